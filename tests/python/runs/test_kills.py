"""SIGKILL from outside: to trainers, a supervisor, the Lighthouse and the host agent."""

import random
import time

import pytest

from running import ENDLESS, QUICK, Run, gated

ALL = [0, 1, 2, 3]


def kill(run, *replicas, rank=0):
    """Kills a rank of each replica at once, and waits until each has been started again."""
    for replica in replicas:
        run.wait_for("proc_started", replica=replica, rank=rank)
    last = {r: run.of("proc_started", role="trainer", replica=r, rank=rank)[-1] for r in replicas}
    assert len(run.kill(*(start["pid"] for start in last.values()))) == len(replicas)
    for replica, start in last.items():
        following = start["incarnation"] + 1
        run.wait_for("proc_started", replica=replica, rank=rank, incarnation=following)


def wait_until_back(run, replicas, everyone=ALL):
    def healed(replica):
        died = run.of("proc_failed", replica=replica)[-1]["t"]
        return any(heal["t"] > died for heal in run.of("heal", replica=replica))

    run.until(lambda: all(map(healed, replicas)), f"the heal of {replicas}")
    run.wait_for_commit(everyone)


@pytest.mark.slow
@pytest.mark.parametrize(("sync", "procs", "steps_per_commit"), [("ddp", 1, 1), ("diloco", 2, 2)])
def test_twenty_kills_lose_nothing(tmp_path, sync, procs, steps_per_commit):
    chance = random.Random(20)
    flags = ("--sync", sync, "--procs", procs, *(("--sync-every", 2) if sync == "diloco" else ()))
    with Run(tmp_path / "run", *flags, *QUICK, *ENDLESS) as run:
        run.wait_for_commit(ALL)
        for _ in range(4):
            # One while it trains and again as it starts; then two at once, and one as it heals.
            alone, *pair = chance.sample(ALL, 3)
            time.sleep(chance.uniform(0, 0.1))
            kill(run, alone, rank=chance.randrange(procs))
            kill(run, alone, rank=chance.randrange(procs))
            time.sleep(chance.uniform(0, 0.1))
            kill(run, *pair, rank=chance.randrange(procs))
            time.sleep(chance.uniform(0, 0.5))
            kill(run, pair[0], rank=chance.randrange(procs))
            wait_until_back(run, [alone, *pair])
        run.interrupt()
        run.finish(130)

    failures = run.of("proc_failed")
    assert len(failures) == run.summary["failures"] == 20
    assert all("SIGKILL" in failure["cause"] for failure in failures), failures
    assert not run.of("rollback")
    assert len(run.summary["weights_sha256"]) == 4
    assert run.digest
    run.check_committed_once(steps_per_commit, in_flight=4 * steps_per_commit)


def test_control_procs_are_replaced_and_lost_state_comes_from_a_checkpoint(tmp_path):
    flags = ("--replicas", 2, "--checkpoint-every", 10)
    with Run(tmp_path / "run", *flags, *QUICK, *ENDLESS, env=gated(tmp_path)) as run:
        run.wait_for_commit([0, 1])
        run.kill(run.pid("lighthouse"))
        assert "SIGKILL" in run.wait_for("proc_failed", role="lighthouse")["cause"]
        run.wait_for_commit([0, 1])
        run.until(lambda: len(run.of("proc_started", role="trainer")) >= 2)
        assert not run.of("proc_failed", role="trainer")

        run.kill(run.pid("supervisor", replica=1))
        run.wait_for("proc_failed", role="supervisor", replica=1)
        wait_until_back(run, [1], everyone=[0, 1])

        saved = run.wait_for("checkpoint")["step"]
        (tmp_path / "hold").touch()
        kill(run, 0, 1)
        (tmp_path / "hold").unlink()
        rollback = run.wait_for("rollback")
        assert rollback["step"] >= saved
        assert "every holder of the state was lost" in rollback["cause"]
        run.wait_for_commit([0, 1])
        run.process.terminate()
        run.finish(1)

    assert run.of("checkpoint")[-1]["step"] == run.summary["steps"]
    assert "--resume" in run.output
    assert run.summary["tokens"] == sum(commit["tokens"] for commit in run.standing_commits())
    run.check_committed_once(in_flight=2)


def test_losing_every_holder_with_no_checkpoint_ends_the_run(tmp_path):
    with Run(tmp_path / "run", "--replicas", 1, *QUICK, *ENDLESS) as run:
        run.wait_for("commit")
        run.kill(run.pid("trainer"))
        run.finish(1)
    assert "there is no checkpoint" in run.output
    assert "replica 0, rank 0: " in run.output
    assert "SIGKILL" in run.output.partition("there is no checkpoint")[2]
    run.check_committed_once(in_flight=1)


def test_a_kill_in_the_last_save_loses_nothing(tmp_path):
    (tmp_path / "save").touch()
    with Run(tmp_path / "run", "--replicas", 2, "--steps", 3, *QUICK, env=gated(tmp_path)) as run:
        run.until((tmp_path / "saving-0-1").exists)
        kill(run, 0)
        (tmp_path / "save").unlink()
        run.finish()
    assert [saved["step"] for saved in run.of("checkpoint")] == [3]
    assert not run.of("rollback")
    assert sorted(run.summary["weights_sha256"]) == ["0", "1"]
    assert run.digest


def test_a_run_that_goes_back_from_its_last_save_and_is_stopped_is_not_whole(tmp_path):
    (tmp_path / "save").touch()
    flags = ("--replicas", 1, "--steps", 5, "--checkpoint-every", 3, *QUICK)
    with Run(tmp_path / "run", *flags, env=gated(tmp_path)) as run:
        run.until((tmp_path / "saving-0-1").exists)
        (tmp_path / "pause-3").touch()
        kill(run, 0)
        assert run.wait_for("rollback")["step"] == 3
        run.interrupt()
        run.wait_for("stopping")
        (tmp_path / "pause-3").unlink()
        (tmp_path / "save").unlink()
        run.finish(130)
    assert run.summary["steps"] == 4
    assert not (run.out / "model").exists()
