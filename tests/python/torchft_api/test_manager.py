"""Manager and its wrappers, with a real Lighthouse and a thread for each replica."""

import logging
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.futures import Future

from danaus import ft
from danaus.ft import process_group
from danaus.ft.ddp import PureDistributedDataParallel
from danaus.ft.manager import WorldSizeMode
from danaus.ft.member import PoisonedError
from danaus.ft.sampler import LedgerSampler
from waiting import PATIENCE

LONG = timedelta(seconds=PATIENCE)


def step(manager, value, **options):
    """Gives whether the step committed, and what became of `value`."""
    manager.start_quorum()
    tensor = torch.tensor([value])
    manager.allreduce(tensor, **options).wait()
    return manager.should_commit(), tensor.item()


def started(make_job, replicas, **options):
    job = make_job(replicas)
    managers = [job.manager(**options) for _ in range(replicas)]
    job.each(step, managers, [0.0] * replicas)
    return job, managers


def linear(seed):
    model, generator = nn.Linear(3, 2), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    return model


def test_steps_reduce_and_are_counted(make_job, caplog):
    caplog.set_level(logging.INFO, "torchft_commits")
    job = make_job(2)
    managers = [job.manager(replica_id=name) for name in "ab"]
    assert (managers[0].num_participants(), managers[0].participating_rank()) == (0, None)
    assert job.each(step, managers, [1.0, 2.0]) == [(True, 1.5)] * 2
    for op, expected in [(dist.ReduceOp.SUM, 7), (dist.ReduceOp.MAX, 4)]:
        results = job.each(lambda m, x, op=op: step(m, x, reduce_op=op), managers, [3, 4])
        assert results == [(True, expected)] * 2
    results = job.each(lambda m, x: step(m, x, should_quantize=True), managers, [127.0, 381.0])
    assert results == [(True, 254)] * 2
    assert managers[1].state_dict() == {"step": 4, "batches_committed": 8}
    assert {manager.participating_rank() for manager in managers} == {0, 1}
    logged = [record for record in caplog.records if record.name == "torchft_commits"]
    assert [(r.step, r.commit_result) for r in logged if r.replica_id == "a"] == [
        (number, True) for number in range(4)
    ]


def test_reductions_work_between_steps(make_job):
    _, managers = started(make_job, 2)
    tensors = torch.tensor([1, 2]), torch.tensor([3, 4])
    groups = map(process_group.ManagedProcessGroup, managers)
    for work in [g.allreduce([t], dist.ReduceOp.SUM) for g, t in zip(groups, tensors, strict=True)]:
        work.wait()
    assert [tensor.tolist() for tensor in tensors] == [[4, 6]] * 2


def test_survivors_reduce_again_until_they_have_used_a_result(make_job):
    job, (*survivors, leaver) = started(make_job, 3)
    tensors = [torch.tensor([1.0]), torch.tensor([3.0])]
    works = []
    for manager, tensor in zip(survivors, tensors, strict=True):
        manager.start_quorum()
        works.append(manager.allreduce(tensor))
    leaver.shutdown()
    job.each(lambda work: work.wait(), works)
    assert job.each(ft.Manager.should_commit, survivors) == [True, True]
    assert [tensor.item() for tensor in tensors] == [2, 2]
    assert survivors[0].state_dict() == {"step": 2, "batches_committed": 5}


def test_a_result_that_no_longer_holds_is_rejected(make_job):
    job, (survivor, leaver) = started(make_job, 2)

    def reduce(manager):
        manager.start_quorum()
        manager.allreduce(torch.ones(1)).wait()

    job.each(reduce, [survivor, leaver])
    leaver.shutdown()
    assert not survivor.should_commit()
    assert step(survivor, 5.0) == (True, 5)
    assert survivor.current_step() == 2


def test_an_error_rejects_the_step_on_every_replica(make_job):
    job, (healthy, failing) = started(make_job, 2)
    other = job.start(step, healthy, 1.0)
    failing.start_quorum()
    broken = Future()
    wrapped = failing.wrap_future(broken, default=7)
    broken.set_exception(error := OSError("no data"))
    assert wrapped.wait() == 7
    assert failing.errored().original_exception is error
    assert "no data" in failing.errored().stack_trace
    assert not failing.should_commit()
    following = job.start(step, failing, 3.0)
    assert other.result(PATIENCE) == (False, 1)
    assert step(healthy, 1.0) == following.result(PATIENCE) == (True, 2)
    assert failing.errored() is None


def test_a_step_that_one_survivor_cannot_repeat_is_rejected_on_all(make_job):
    """Else their loops would take different numbers of turns, and their schedules would part."""
    job, managers = started(make_job, 3, max_retries=1)
    works = []
    for manager in managers:
        manager.start_quorum()
        works.append(manager.allreduce(torch.ones(2)))
    *survivors, leaver = managers
    works[0].wait()
    for manager in survivors:
        manager.allreduce(torch.ones(2))
    leaver.shutdown()

    def go_on(manager):
        return manager.should_commit() or step(manager, 1.0)

    assert job.each(go_on, survivors) == [(True, 1)] * 2


def test_a_newcomer_at_a_rejection_gets_the_schedule_of_the_coming_step(make_job):
    job, rejected = make_job(1), threading.Event()

    def train():
        sgd = torch.optim.SGD(linear(0).parameters())
        schedule = torch.optim.lr_scheduler.StepLR(sgd, 1)
        manager = job.manager({"schedule": schedule}, min_replica_size=2)
        while not step(manager, 1.0)[0]:
            sgd.step()
            schedule.step()
            rejected.set()
        return schedule.last_epoch

    veteran = job.start(train)
    assert rejected.wait(PATIENCE)
    assert job.start(train).result(PATIENCE) == veteran.result(PATIENCE)


def test_a_gradient_that_is_not_finite_never_commits_and_its_replica_is_healed(make_job):
    job, models = make_job(2), [linear(0), linear(0)]
    managers = [job.manager({"model": model}, init_sync=False) for model in models]
    nn.init.constant_(models[1].weight, float("nan"))

    def train(manager, model):
        committed = []
        while manager.batches_committed() <= manager.current_step():
            manager.start_quorum()
            gradient = model.weight.detach().clone()
            manager.allreduce(gradient)
            if manager.should_commit():
                committed.append(gradient)
        return committed

    for committed in job.each(train, managers, models):
        assert all(torch.equal(gradient, linear(0).weight) for gradient in committed)
    assert torch.equal(models[1].weight, linear(0).weight)


def test_a_microbatch_that_is_never_finite_ends_the_run(make_job):
    manager = make_job(1).manager(max_retries=3)
    with pytest.raises(PoisonedError):
        for _ in LedgerSampler(range(4), manager.member, 2):
            assert not step(manager, float("inf"))[0]


def test_too_few_replicas_do_not_commit_and_retries_run_out(make_job):
    manager = make_job(1).manager(min_replica_size=2, max_retries=2)
    assert [step(manager, 1.0)[0] for _ in range(2)] == [False, False]
    with pytest.raises(RuntimeError, match="3 commits in a row have failed"):
        step(manager, 1.0)


def test_a_spare_adds_nothing_but_gets_the_result(make_job):
    mode = WorldSizeMode.FIXED_WITH_SPARES
    job, managers = started(make_job, 3, min_replica_size=2, world_size_mode=mode)
    values = [{0: 1.0, 1: 2.0, None: 99.0}[manager.participating_rank()] for manager in managers]
    assert job.each(step, managers, values) == [(True, 1.5)] * 3
    assert sum(manager.is_participating() for manager in managers) == 2


def test_the_furthest_checkpoint_is_the_one_that_all_resume_from(make_job):
    job, models = make_job(2), [linear(0), linear(1)]
    managers = [job.manager({"model": model}) for model in models]
    managers[1].load_state_dict({"step": 40, "batches_committed": 77})
    job.each(step, managers, [0.0, 0.0])
    assert managers[0].state_dict() == {"step": 41, "batches_committed": 79}
    assert torch.equal(models[0].weight, linear(1).weight)


class TorchGloo(process_group.ProcessGroupWrapper):
    def _create_pg(self, store, rank, world_size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = LONG
        return dist.ProcessGroupGloo(store, rank, world_size, options)


def test_a_process_group_with_its_own_connections_meets_in_a_store(make_job, store):
    job = make_job(2)
    managers = [
        job.manager(pg=TorchGloo(LONG), store_addr="127.0.0.1", store_port=store.port)
        for _ in range(2)
    ]
    assert job.each(step, managers, [1.0, 2.0]) == [(True, 1.5)] * 2


def test_a_failure_of_a_wrapped_process_group_spoils_one_step(make_job):
    pg = process_group.FakeProcessGroupWrapper(ft.ProcessGroupGloo(LONG))
    manager = make_job(1).manager(pg=pg)
    assert step(manager, 1.0) == (True, 1)
    pg.report_future_error(RuntimeError("injected"))
    assert step(manager, 2.0) == (False, 2)
    assert step(manager, 3.0) == (True, 3)


def test_an_error_that_spoils_every_step_is_logged_once(make_job, caplog):
    manager = make_job(1).manager()
    for _ in range(2):
        manager.start_quorum()
        manager.report_error(OSError("no data"))
        assert not manager.should_commit()
    (message,) = caplog.messages
    # It has a prefix once this process has used actors.
    assert message.endswith("step 0 cannot commit: OSError: no data")


def test_misuse_is_named(make_job, monkeypatch):
    job = make_job(1)
    with pytest.raises(ValueError, match="no state is registered"):
        job.manager(load_state_dict=None, state_dict=None).start_quorum()
    manager = job.manager()
    with pytest.raises(AssertionError, match="call start_quorum"):
        manager.allreduce(torch.ones(1))
    with pytest.raises(ValueError, match="can be averaged"):
        manager.allreduce(torch.ones(1, dtype=torch.int64))
    with pytest.raises(AssertionError, match="already registered"):
        manager.register_state_dict_fn("default", print, dict)
    monkeypatch.setenv("TORCHFT_TIMEOUT_SEC", "soon")
    with pytest.raises(ValueError, match="TORCHFT_TIMEOUT_SEC must be whole seconds"):
        job.manager()


def test_a_quorum_that_never_forms_times_out(make_job):
    manager = make_job(2).manager()
    manager.start_quorum(timeout=timedelta(milliseconds=10))
    with pytest.raises(TimeoutError):
        manager.wait_quorum()


@pytest.mark.parametrize("wrapper", [ft.DistributedDataParallel, PureDistributedDataParallel])
def test_training_matches_one_process_on_the_whole_batch(make_job, wrapper):
    job, models = make_job(2), [linear(0), linear(1)]
    data = torch.randn(2, 4, 5, 3, generator=torch.Generator().manual_seed(0))
    first_weights = []

    def train(model, batches):
        sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        manager = job.manager({"model": model, "sgd": sgd})
        replicated, optimizer = wrapper(manager, model), ft.Optimizer(manager, sgd)
        assert optimizer.param_groups is sgd.param_groups
        optimizer.zero_grad()
        first_weights.append({name: x.clone() for name, x in model.state_dict().items()})
        for batch in batches:
            optimizer.zero_grad()
            replicated(batch).square().mean().backward()
            optimizer.step()

    job.each(train, models, data)
    plain = linear(2)
    plain.load_state_dict(first_weights[0])
    sgd = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for batch in data.transpose(0, 1):
        sgd.zero_grad()
        plain(batch).square().mean().backward()
        sgd.step()
    assert torch.equal(models[0].weight, models[1].weight)
    torch.testing.assert_close(models[0].state_dict(), plain.state_dict())


def test_a_parameter_that_one_replica_used_gets_its_gradient_on_all(make_job):
    class Branches(nn.ModuleList):
        def forward(self, which):
            return self[which](torch.ones(3)).sum()

    job = make_job(2)

    def gradients(which):
        model, manager = Branches(map(linear, range(3))), job.manager()
        replicated = ft.DistributedDataParallel(manager, model, bucket_cap_mb=1e-5)
        manager.start_quorum()
        replicated(which).backward()
        assert manager.should_commit()
        return [
            branch.bias.grad if branch.bias.grad is None else branch.bias.grad[0]
            for branch in model
        ]

    assert job.each(gradients, [0, 1]) == [[0.5, 0.5, None]] * 2


@pytest.mark.parametrize("wrapper", [ft.DistributedDataParallel, PureDistributedDataParallel])
def test_sparse_gradients_are_averaged(make_job, wrapper):
    job = make_job(2)

    def gradient(row):
        model, manager = nn.Embedding(3, 2, sparse=True), job.manager()
        replicated = wrapper(manager, model)
        manager.start_quorum()
        replicated(torch.tensor([row])).sum().backward()
        assert manager.should_commit()
        assert model.weight.grad.is_sparse
        return model.weight.grad.to_dense()[:, 0].tolist()

    assert job.each(gradient, [0, 2]) == [[0.5, 0, 0.5]] * 2


def test_a_newcomer_takes_weights_optimizer_and_schedule(make_job, caplog):
    caplog.set_level(logging.INFO, "danaus.ft.heals")
    job, together = make_job(1), threading.Event()

    def train(seed):
        model = linear(seed)
        adam = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.999)
        manager = job.manager({"model": model, "adam": adam, "schedule": schedule})
        replicated, optimizer = (
            ft.DistributedDataParallel(manager, model),
            ft.Optimizer(manager, adam),
        )
        while manager.batches_committed() < manager.current_step() + 3:
            optimizer.zero_grad()
            replicated(torch.full((3,), seed + 1.0)).square().sum().backward()
            before = manager.current_step()
            optimizer.step()
            if manager.current_step() > before:
                schedule.step()
                together.set()
        return model.weight.tolist(), schedule.get_last_lr(), manager.state_dict()

    veteran = job.start(train, 0)
    assert together.wait(PATIENCE)
    assert job.start(train, 1).result(PATIENCE) == veteran.result(PATIENCE)
    (report,) = (record.heal for record in caplog.records if record.name == "danaus.ft.heals")
    assert report.step > 0


def test_the_ledger_sampler_loses_nothing_with_a_replica(make_job):
    job = make_job(2)

    def train(leaves_at):
        manager, seen = job.manager(), []
        for indices in LedgerSampler(range(100), manager.member, 2, shuffle=False):
            if manager.current_step() == leaves_at:
                manager.shutdown()
                break
            if step(manager, 0.0)[0]:
                seen += indices
        return seen

    seen = sorted(index for part in job.each(train, [3, 10]) for index in part)
    assert seen == list(range(26))
