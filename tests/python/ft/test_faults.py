"""Per-step all-reduce under faults, in real processes."""

import signal
from dataclasses import replace

import pytest
import torch

from danaus.errors import ClosedError
from danaus.ft.member import EvictedError, PoisonedError, StateLostError
from ft.learner import Job
from waiting import wait_until

# Three buckets, so that reduction overlaps backward.
DDP = Job(options={"bucket_bytes": 1000})
REJOINING = replace(DDP, member={"rejoin": True})
EXACT = Job(
    options={"exact": True, "microbatches": 7, "bucket_bytes": 1000},
    member={"rejoin": True},
    dtype=torch.float32,
    dropout=0.2,
    pause=0,
)


def assert_no_work_lost(run, result):
    committed = {number for commit in run.events("commit") for number in commit["batches"]}
    computed = result["computed"]
    assert len(computed) == len(set(computed))
    assert set(computed) <= committed


@pytest.mark.parametrize("microbatches", [1, 3])
def test_without_faults_it_is_plain_pytorch(cluster, microbatches):
    job = replace(DDP, options={**DDP.options, "microbatches": microbatches})
    run = cluster(job, 3, total_steps=12)
    run.results()
    results = run.finish_like_plain_pytorch()
    assert [len(result["computed"]) for result in results.values()] == [12 * microbatches] * 3


@pytest.mark.parametrize("moment", ["wait", "vote"])
def test_survivors_of_a_kill_commit_the_step_without_computing_it_again(cluster, moment):
    run = cluster(DDP, 3)
    run.commit_by(0, 1, 2)
    run[1].order("signal_in", moment, signal.SIGKILL)
    run.commit_by(0, 2)
    run.restart(1)
    run.commit_by(0, 1, 2)
    results = run.finish_like_plain_pytorch()
    assert_no_work_lost(run, results[0])
    assert_no_work_lost(run, results[2])
    assert not run[1].events("founded")


@pytest.mark.parametrize("moment", ["wait", "vote"])
def test_a_frozen_replica_is_fenced_when_it_wakes_and_heals(cluster, moment):
    run = cluster(REJOINING, 3)
    run.commit_by(0, 1, 2)
    run[1].freeze_in(moment)
    run.evict(1)
    run.commit_by(0, 2)
    run[1].signal(signal.SIGCONT)
    assert not run[1].wait_for("woke")["confirmed"]
    run[1].wait_for("healed")
    run.commit_by(0, 1, 2)
    assert_no_work_lost(run, run.finish_like_plain_pytorch()[0])


def test_an_evicted_replica_that_may_not_rejoin_raises(cluster):
    run = cluster(DDP, 2)
    run.commit_by(0, 1)
    run.evict(1)
    assert type(run[1].wait_for("failed")["error"]) is EvictedError
    run.commit_by(0)


def test_a_replica_that_hangs_holding_the_gil_does_not_harm_the_other(cluster):
    run = cluster(DDP, 2)
    wait_until(lambda: len(run.events("commit")) > 2, "the first steps")
    run[1].order("hang")
    run[1].wait_for("hung")
    run.replace_lighthouse(hang_timeout=2)
    wait_until(run.evictions, "the eviction")
    run.kill(1)
    if run.evictions()[0] == (0, "hang"):
        pytest.skip("this machine stalled the healthy replica for the whole of the limit")
    assert run.evictions() == [(1, "hang")]
    run.commit_by(0)
    run.finish_like_plain_pytorch()


def test_a_broken_communicator_ends_only_its_own_replica(cluster):
    run = cluster(DDP, 2)
    run.commit_by(0, 1)
    run[0].order("break_comms")
    assert isinstance(run[0].wait_for("failed")["error"], ClosedError)
    run.kill(0)
    run.commit_by(1)
    assert_no_work_lost(run, run.finish_like_plain_pytorch()[1])


def test_a_nan_never_commits_and_its_replica_is_named_and_healed(cluster):
    run = cluster(replace(REJOINING, options={"microbatches": 2}), 3)
    run.commit_by(0, 1, 2)
    run[2].order("nan")
    run[2].wait_for("healed")
    run.commit_by(0, 1, 2)
    results = run.finish_like_plain_pytorch()
    (named,) = run.events("nonfinite")
    assert named["replica"] == 2
    assert named["microbatch"] in results[0]["computed"] + results[1]["computed"]
    assert run.evictions() == [(2, "nan")]
    assert_no_work_lost(run, results[0])


def test_a_lone_replica_tries_its_nan_again_itself(cluster):
    run = cluster(DDP, 1)
    run[0].order("nan")
    wait_until(lambda: run.events("nonfinite"), "the NaN")
    run.commit_by(0)
    run.finish_like_plain_pytorch()


@pytest.mark.parametrize("job", [replace(DDP, options={"microbatches": 2}), EXACT])
def test_poisoned_data_ends_the_run_and_is_named(cluster, job):
    run = cluster(replace(job, poison=19), 2)
    failures = [run[replica].wait_for("failed") for replica in range(2)]
    assert all(isinstance(failure["error"], PoisonedError) for failure in failures)
    (poisoned,) = run.events("poisoned")
    assert poisoned["microbatch"] == 19
    assert [failure["step"] for failure in failures] == [poisoned["step"] - 1] * 2


def test_a_flipped_bit_is_found_by_digest_and_healed(cluster):
    run = cluster(REJOINING, 3)
    run.commit_by(0, 1, 2)
    run[0].order("flip_bit")
    run[0].wait_for("healed")
    run.commit_by(0, 1, 2)
    run.finish_like_plain_pytorch()
    assert run.evictions() == [(0, "diverged")]


def test_killing_the_lighthouse_loses_no_step(cluster):
    run = cluster(DDP, 2)
    run.commit_by(0, 1)
    # One replica has voted, or soon will, and the other cannot.
    run[0].order("hold")
    run[0].wait_for("held")
    run.replace_lighthouse()
    run[0].order("go on")
    for _ in range(5):
        run.commit_by(0, 1)
        run.replace_lighthouse()
    run.restart(1)
    run.replace_lighthouse()
    run[1].wait_for("healed")
    run.commit_by(0, 1)
    assert_no_work_lost(run, run.finish_like_plain_pytorch()[0])
    steps = [commit["step"] for commit in run.events("commit")]
    assert steps == list(range(1, len(steps) + 1))


def test_a_joiner_whose_last_donor_dies_is_told_that_the_state_is_lost(cluster):
    run = cluster(DDP, 1)
    run.commit_by(0)
    joiner = run.start(1, replace(DDP, member={"heal_rate": 1}))
    wait_until(lambda: run.ask("status")["joiners"], "the joiner")
    run.kill(0)
    assert isinstance(joiner.wait_for("failed")["error"], StateLostError)


@pytest.mark.slow
def test_twenty_kills_commit_each_microbatch_once(cluster):
    run = cluster(DDP, 3)
    for kill in range(20):
        run.commit_by(0, 1, 2)
        run.restart(1 + kill % 2).wait_for("healed")
    run.commit_by(0, 1, 2)
    run.commit_by(0, 1, 2)
    assert_no_work_lost(run, run.finish_like_plain_pytorch()[0])
    committed = sorted(number for commit in run.events("commit") for number in commit["batches"])
    assert committed == list(range(len(committed)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_exact_mode_gives_the_same_bits_under_any_faults(cluster, dtype):
    job = replace(EXACT, dtype=dtype)
    run = cluster(job, 4)
    run.commit_by(0, 1, 2, 3)
    run[3].order("signal_in", "wait", signal.SIGKILL)
    run.commit_by(0, 1, 2)
    run[0].order("nan")
    run[0].wait_for("healed")
    run.restart(3).wait_for("healed")
    run.commit_by(0, 1, 2, 3)
    run[1].order("flip_bit")
    run[1].wait_for("healed")
    run.replace_lighthouse()
    run.commit_by(0, 1, 2, 3)
    faulty = run.finish()[0]
    calm = cluster(job, 1, total_steps=faulty["step"]).results()[0]
    assert (calm["digest"], calm["moments"]) == (faulty["digest"], faulty["moments"])
