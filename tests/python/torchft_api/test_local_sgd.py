"""torchft's LocalSGD and DiLoCo, against the maths written out for one process."""

import copy
import threading

import pytest
import torch
from torch import nn

from danaus.ft.local_sgd import DiLoCo, LocalSGD
from waiting import PATIENCE

DATA = torch.randn(2, 24, 5, 3, generator=torch.Generator().manual_seed(0))


def make_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    return model


def inner_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def nesterov(module):
    return torch.optim.SGD(module.parameters(), lr=0.7, momentum=0.9, nesterov=True)


def train_replicas(job, make_context):
    def train(batches):
        model = make_model()
        optimizer = adam(model)
        manager = job.manager({"model": model}, use_async_quorum=False, init_sync=False)
        with make_context(manager, model, optimizer):
            for batch in batches:
                inner_step(model, optimizer, batch)
        return model.state_dict(), manager.state_dict()

    return job.each(train, DATA)


def plain_diloco(rounds_of, delay, alpha):
    agreed = make_model()
    models = [copy.deepcopy(agreed) for _ in DATA]
    inner, outer = [adam(model) for model in models], [nesterov(layer) for layer in agreed]
    for index in range(DATA.shape[1]):
        for model, optimizer, batches in zip(models, inner, DATA, strict=True):
            inner_step(model, optimizer, batches[index])
        turn, done = index // rounds_of % 2, index % rounds_of + 1
        copies = list(zip(*(m[turn].parameters() for m in [agreed, *models]), strict=True))
        with torch.no_grad():
            for shared, *own in copies if done == rounds_of - delay else []:
                shared.grad = shared - sum(own) / len(own)
            if done == rounds_of:
                outer[turn].step()
                for shared, *own in copies:
                    for weights in own:
                        weights.copy_((1 - alpha) * shared + alpha * weights)
    return [model.state_dict() for model in models]


@pytest.mark.parametrize(
    ("delay", "alpha", "options"),
    [(0, 0.0, {}), (2, 0.25, {"use_bucketization": True, "bucket_cap_mb": 1e-5})],
)
def test_diloco(make_job, delay, alpha, options):
    def context(manager, model, optimizer):
        streaming = {"fragment_sync_delay": delay, "fragment_update_alpha": alpha}
        outer = [nesterov(layer) for layer in model]
        return DiLoCo(manager, list(model), optimizer, outer, 8, **streaming, **options)

    results = train_replicas(make_job(2), context)
    for (weights, counters), expected in zip(results, plain_diloco(4, delay, alpha), strict=True):
        torch.testing.assert_close(weights, expected)
        assert counters == {"step": 6, "batches_committed": 12}


def test_local_sgd(make_job):
    results = train_replicas(make_job(2), lambda *arguments: LocalSGD(*arguments, sync_every=6))
    models = [make_model() for _ in DATA]
    optimizers = [adam(model) for model in models]
    for index in range(DATA.shape[1]):
        for model, optimizer, batches in zip(models, optimizers, DATA, strict=True):
            inner_step(model, optimizer, batches[index])
        for copies in zip(*(m.parameters() for m in models), strict=True) if index % 6 == 5 else []:
            mean = sum(copies).detach() / len(copies)
            for weights in copies:
                weights.detach().copy_(mean)
    for weights, _ in results:
        torch.testing.assert_close(weights, models[0].state_dict())


class Counter(dict):
    state_dict, load_state_dict = dict.copy, dict.update


def test_a_newcomer_joins_diloco_with_the_same_weights_momentum_rate_and_counts(make_job):
    job, under_way = make_job(1), threading.Event()

    def train(replica):
        model = make_model()
        inner, outer = adam(model), nesterov(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(inner, 0.999)
        steps = Counter(begun=0, taken=0)
        state = {"model": model, "inner": inner, "schedule": schedule, "steps": steps}
        manager = job.manager(state, use_async_quorum=False)
        with DiLoCo(manager, [model], inner, outer, sync_every=4):
            while manager.batches_committed() < manager.current_step() + 2:
                steps["begun"] += 1
                inner_step(model, inner, DATA[replica, 0])
                steps["taken"] += 1
                schedule.step()
                if manager.current_step():
                    under_way.set()
        momentum = outer.state_dict()["state"]
        assert steps["begun"] == steps["taken"] == 4 * manager.current_step()
        assert all(manager.global_weights[p].equal(p) for p in model.parameters())
        return model.state_dict(), momentum, schedule.get_last_lr(), manager.state_dict()

    veteran = job.start(train, 0)
    assert under_way.wait(PATIENCE)
    newcomer = job.start(train, 1)
    torch.testing.assert_close(newcomer.result(PATIENCE), veteran.result(PATIENCE), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sync_every": 1}, "multiple of the number of fragments"),
        ({"sync_every": 5}, "multiple of the number of fragments"),
        ({"sync_every": 4, "fragment_sync_delay": 2}, "delay must be below"),
        ({"sync_every": 4, "fragment_update_alpha": 1.5}, "alpha must be"),
        ({"sync_every": 4}, "use_async_quorum=False"),
    ],
)
def test_bad_settings_of_diloco_are_refused(make_job, options, complaint):
    manager, model = make_job(1).manager(use_async_quorum="async" in complaint), make_model()
    with pytest.raises(ValueError, match=complaint):
        DiLoCo(manager, list(model), adam(model), nesterov(model), **options)
