"""Four replicas of two procs run DiLoCo, and one trainer raises."""

import pytest

from running import ENDLESS, QUICK, Run, gated


@pytest.mark.slow
def test_survivors_go_on_while_a_replica_restarts_and_heals(tmp_path):
    shape = ("--replicas", 4, "--procs", 2, "--sync", "diloco", "--sync-every", 20)
    # The hook raises in one trainer when told, and holds its replacement back until told.
    env = gated(tmp_path)
    with Run(tmp_path / "run", *shape, *QUICK, *ENDLESS, env=env) as run:
        first = run.wait_for("commit")
        assert (first["quorum_id"], first["replicas"], first["step"]) == (1, [0, 1, 2, 3], 20)

        (tmp_path / "hold").touch()
        (tmp_path / "raise-0-1-1").touch()
        failure = run.wait_for("proc_failed")
        assert (failure["role"], failure["replica"], failure["rank"]) == ("trainer", 0, 1)
        assert failure["cause"] == "ZeroDivisionError: told to fail"
        assert failure["traceback"].startswith("Traceback (most recent call last)")
        assert "train/trainer.py" in failure["traceback"]
        assert run.wait_for_commit([1, 2, 3])["quorum_id"] == 2

        (tmp_path / "hold").unlink()
        assert run.wait_for_commit([0, 1, 2, 3])["quorum_id"] == 3
        run.interrupt()
        run.finish(130)

    quorums = [(event["quorum_id"], event["replicas"]) for event in run.of("quorum")]
    assert quorums[:3] == [(1, [0, 1, 2, 3]), (2, [1, 2, 3]), (3, [0, 1, 2, 3])]
    starts = [len(run.of("proc_started", role="trainer", replica=r)) for r in range(4)]
    assert starts == [4, 2, 2, 2]
    assert len(run.of("proc_started", role="supervisor")) == 4
    assert len(run.of("proc_failed")) == 1
    heals = run.of("heal")
    assert {heal["replica"] for heal in heals} == {0}
    assert set() < set(heals[0]["donors"]) <= {1, 2, 3}
    assert sorted(run.summary["weights_sha256"]) == ["0", "1", "2", "3"]
    assert run.digest
    run.check_committed_once(steps_per_commit=20, in_flight=4 * 20)
