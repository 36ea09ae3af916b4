"""DiLoCo and LocalSGD in real processes, against a plain PyTorch account of their maths."""

import copy
import functools
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from ft import learner
from ft.learner import Job
from waiting import wait_until

STREAMING = {"sync_every": 9, "fragments": 3, "delay": 1, "alpha": 0.25}
NESTEROV = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def expected_weights(job, replicas, commits):
    """Runs every replica in turn, on the microbatches that the Lighthouse committed for it."""
    options = job.options
    count, delay = options.get("fragments", 1), options.get("delay", 0)
    length = options["sync_every"] // count
    center = learner.make_model(job)
    outer = (NESTEROV if job.sync == "diloco" else torch.optim.SGD)(
        center.parameters(), **({} if job.sync == "diloco" else {"lr": 1})
    )
    models = [copy.deepcopy(center) for _ in range(replicas)]
    inners = [learner.make_optimizer(model) for model in models]
    shares = [np.split(np.array(commit["batches"]), replicas) for commit in commits]
    streams = [iter(np.concatenate(column).tolist()) for column in zip(*shares, strict=True)]

    def train(steps):
        for model, (optimizer, schedule), stream in zip(models, inners, streams, strict=True):
            for _ in range(steps):
                optimizer.zero_grad()
                learner.loss_of(model, job, next(stream)).backward()
                optimizer.step()
                schedule.step()

    for number, (commit, share) in enumerate(zip(commits, shares, strict=True)):
        last = commit is commits[-1]
        synced = range(count) if last else [number % count]
        train(commit["step"] - number * length - (0 if last else delay))
        tokens = [sum(map(learner.tokens_in, batches)) for batches in share]
        assert commit["tokens"] == sum(tokens)
        tied = [
            tensors
            for index in synced
            for tensors in zip(
                *(learner.fragments(m, count)[index] for m in (center, *models)), strict=True
            )
        ]
        outer.zero_grad()
        for agreed, *own in tied:
            moves = (n * (agreed - weights) for n, weights in zip(tokens, own, strict=True))
            agreed.grad = (sum(moves) / sum(tokens)).detach()
        train(0 if last else delay)
        outer.step()
        for agreed, *own in tied:
            for weights in own:
                weights.data.lerp_(agreed.data, 1 - options.get("alpha", 0))
    return [parameter.detach() for parameter in center.parameters()]


@pytest.mark.parametrize(
    ("sync", "options"),
    [
        ("localsgd", {"sync_every": 4}),
        ("diloco", {"sync_every": 4}),
        ("diloco", {"sync_every": 4, "bucket_bytes": 2000}),
        ("diloco", STREAMING),
        ("diloco", {**STREAMING, "outer": NESTEROV}),
    ],
    ids=["localsgd", "diloco", "three unequal buckets", "streaming", "own outer optimizer"],
)
def test_the_maths_is_that_of_plain_pytorch(cluster, sync, options):
    job = Job(sync, options, pause=0)
    run = cluster(job, 2, total_steps=23)
    run.results()
    result = run.finish()[0]
    assert len(result["computed"]) == 23
    expected = expected_weights(job, 2, run.events("commit"))
    for got, wanted in zip(result["weights"], expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-9)


@pytest.mark.parametrize("sync", ["diloco", "localsgd"])
def test_eight_bits_send_under_three_tenths_and_end_near(cluster, sync):
    job = Job(sync, {"sync_every": 2}, dtype=torch.float32, width=200, pause=0)
    plain = cluster(job, 2, total_steps=20).results()[0]
    run = cluster(replace(job, options={**job.options, "quantize": True}), 2, total_steps=20)
    run.results()
    quantized = run.finish()[0]
    assert quantized["bytes_sent"] < 0.3 * plain["bytes_sent"]
    start = learner.make_model(job)[2].weight.detach().numpy()
    error = np.linalg.norm(quantized["weights"][2] - plain["weights"][2])
    assert 0 < error < 0.1 * np.linalg.norm(plain["weights"][2] - start)


@pytest.mark.parametrize(
    "job",
    [
        Job("localsgd", {"sync_every": 5}),
        Job("diloco", {**STREAMING, "quantize": True}, dtype=torch.float32),
        Job("diloco", {**STREAMING, "outer": NESTEROV}),
        Job("diloco", STREAMING, ranks=2),
    ],
    ids=["localsgd", "quantized", "own outer optimizer", "sharded"],
)
def test_a_replica_that_rejoins_in_a_round_gets_weights_momentum_and_rate(cluster, job):
    run = cluster(job, 3)
    run.commit_by(0, 1, 2)
    run[1].order("signal_in", "wait", signal.SIGKILL)
    run.commit_by(0, 2)
    run.kill(1)
    joiner = run.start(1, replace(job, hold_on_load=True))
    for rank in run.replicas[1]:
        rank.wait_for("held")
    run.commit_by(0, 2)
    for rank in run.replicas[1]:
        rank.order("go on")
    assert joiner.wait_for("healed")["report"].replayed >= 1
    run.commit_by(0, 1, 2)
    survivor = run.finish()[0]
    committed = {number for commit in run.events("commit") for number in commit["batches"]}
    assert len(survivor["computed"]) == survivor["step"]
    assert set(survivor["computed"]) <= committed


def test_a_joiner_that_is_let_in_during_a_round_gets_the_rate_of_its_start(cluster):
    run = cluster(Job("diloco", {"sync_every": 4}), 2, min_replicas=2)
    run.commit_by(0, 1)
    run.restart(1).wait_for("healed")
    run.commit_by(0, 1)
    run.finish()


@pytest.mark.parametrize(
    ("sync", "ranks", "delay"),
    [("localsgd", 1, {}), ("diloco", 2, {}), ("diloco", 1, {"delay": 1})],
    ids=["localsgd", "sharded", "delayed"],
)
def test_a_late_joiner_takes_the_rest_of_the_round(cluster, sync, ranks, delay):
    options = {"sync_every": 8, "late_joins": True, **delay}
    job = Job(sync, options, ranks=ranks)
    run = cluster(job, 0)
    run.start(0, replace(job, lingers_at=19)).wait_for("held")
    run.start(1).wait_for("healed")
    for rank in run.replicas[0]:
        rank.order("go on")
    wait_until(lambda: len(run.events("commit")) >= 5, "two more rounds")
    run.finish()
    alone, late, _, whole = run.events("commit")[1:5]
    assert (alone["replicas"], late["step"], late["replicas"]) == ([0], 24, [0, 1])
    assert 1 <= len(late["batches"]) - len(alone["batches"]) <= 5
    assert len(whole["batches"]) == 16
    assert set(range(max(late["batches"]) + 1)) <= {
        number for commit in run.events("commit") for number in commit["batches"]
    }


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_nan_spoils_only_its_own_round(cluster, replicas):
    run = cluster(Job("diloco", STREAMING, member={"rejoin": True}), replicas)
    run.commit_by(*range(replicas))
    run[0].order("nan")
    wait_until(lambda: run.events("nonfinite"), "the NaN")
    if replicas > 1:
        run[0].wait_for("healed")
    run.commit_by(*range(replicas))
    run.commit_by(*range(replicas))
    result = run.finish()[0]
    assert all(np.isfinite(weights).all() for weights in result["weights"])
    (named,) = run.events("nonfinite")
    assert any(named["microbatch"] in commit["batches"] for commit in run.events("commit"))


def test_a_joiner_after_the_end_gets_the_final_weights(cluster):
    run = cluster(Job("diloco", STREAMING), 1, total_steps=7)
    run.results()
    run.start(1)
    run.finish()
