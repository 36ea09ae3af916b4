"""How a joiner gets the state, in real processes."""

from dataclasses import replace

import pytest

from ft.learner import Job, descriptors
from waiting import wait_until

DDP = Job()
# About 9 MB of shared state: many chunks. The pause keeps a log with no bound short.
WIDE = Job(width=600, member={"log_bytes": 1 << 40}, pause=0.05)


def held_joiner(run, replica, job):
    """Starts a joiner that stops once it has its snapshot, before it replays anything."""
    joiner = run.start(replica, replace(job, hold_on_load=True))
    joiner.wait_for("held")
    return joiner


def test_the_others_go_on_while_a_joiner_heals_from_all_of_them(cluster):
    run = cluster(WIDE, 3)
    run.commit_by(0, 1, 2)
    joiner = held_joiner(run, 3, WIDE)
    for _ in range(3):
        run.commit_by(0, 1, 2)
    joiner.order("go on")
    report = joiner.wait_for("healed")["report"]
    run.commit_by(0, 1, 2, 3)
    run.finish_like_plain_pytorch()
    assert report.replayed >= 3
    assert (report.donors, report.transport) == ((0, 1, 2), "shm")
    assert report.bytes > (3 + report.replayed) * 8 * 600**2
    assert report.rate * report.seconds == pytest.approx(report.bytes)
    first = next(commit for commit in run.events("commit") if 3 in commit["replicas"])
    assert first["step"] == report.step + 1


def test_replay_goes_on_when_a_donor_dies(cluster):
    run = cluster(DDP, 2)
    run.commit_by(0, 1)
    # A survivor that heard of the joiner only after the snapshot's step would have no log.
    run[0].order("hold_until_asked")
    run[0].wait_for("held")
    joiner = held_joiner(run, 2, DDP)
    run.commit_by(0, 1)
    run.kill(1)
    run.commit_by(0)
    joiner.order("go on")
    run.commit_by(0, 2)
    assert len(joiner.events("loaded")) == 1
    run.finish_like_plain_pytorch()


def test_past_the_logs_bound_a_joiner_heals_at_a_boundary(cluster):
    job = replace(DDP, member={"log_bytes": 1})
    run = cluster(job, 2)
    run.commit_by(0, 1)
    # Otherwise the joiner would have to fetch its snapshot within a step.
    for donor in run[0], run[1]:
        donor.order("lift_log_bound")
        donor.wait_for("lifted")
    joiner = held_joiner(run, 2, job)
    for donor in run[0], run[1]:
        donor.order("restore_log_bound")
    for _ in range(4):
        run.commit_by(0, 1)
    wait_until(lambda: not run[0].resources()["regions"], "the donor to let go")
    joiner.order("go on")
    report = joiner.wait_for("healed")["report"]
    assert (report.replayed, len(joiner.events("loaded"))) == (0, 2)
    assert report.waited > 0
    run.commit_by(0, 1, 2)
    run.finish_like_plain_pytorch()


def test_a_joiner_heals_at_a_boundary_when_steps_are_long(cluster):
    job = Job(member={"boundary_heals": True}, pause=0.4)
    run = cluster(job, 1)
    for _ in range(2):
        run.commit_by(0)
    # The joiner must have the state before the donor's pass ends, or the step would take two.
    run[0].order("hold_in_company")
    run[0].wait_for("will hold")
    report = run.start(1, job).wait_for("healed")["report"]
    run[0].order("go on")
    assert report.replayed == 0
    run.commit_by(0, 1)
    run.finish_like_plain_pytorch()


def test_several_joiners_heal_at_once(cluster):
    run = cluster(DDP, 1)
    run.commit_by(0)
    for replica in (1, 2, 3):
        run.start(replica)
    run.commit_by(0, 1, 2, 3)
    run.finish_like_plain_pytorch()


@pytest.mark.parametrize("where", ["lighthouse", "member"])
def test_a_run_that_has_too_few_replicas_waits_for_a_joiner(cluster, where):
    least = {"min_replicas": 2}
    run = cluster(DDP, 2, **least) if where == "lighthouse" else cluster(Job(member=least), 2)
    run.commit_by(0, 1)
    run.restart(0).wait_for("healed")
    run.commit_by(0, 1)
    run.finish_like_plain_pytorch()
    assert all(commit["replicas"] == [0, 1] for commit in run.events("commit"))


def test_a_joiner_after_the_end_gets_the_final_state(cluster):
    run = cluster(DDP, 2, total_steps=5)
    run.results()
    run.start(2)
    assert run.finish_like_plain_pytorch()[2]["computed"] == []


def test_a_joiner_that_is_still_replaying_at_the_end_gets_the_final_state(cluster):
    run = cluster(DDP, 1)
    run.commit_by(0)
    joiner = held_joiner(run, 1, DDP)
    run.commit_by(0)
    run.ask("request_stop")
    run[0].wait_for("finished")
    joiner.order("go on")
    run.finish_like_plain_pytorch()


def test_a_joiner_with_another_model_is_told_what_differs(cluster):
    run = cluster(DDP, 1)
    run.commit_by(0)
    error = run.start(1, Job(width=25)).wait_for("failed")["error"]
    assert "'0.bias' is shared torch.float64 (25,) here and shared torch.float64 (24,)" in str(
        error
    )
    run.kill(1)
    run.commit_by(0)
    run.finish_like_plain_pytorch()


def test_sharded_replicas_heal_when_a_donor_dies_half_way(cluster):
    # Three is not divided evenly, so the ranks' shards differ in size.
    job = Job(ranks=2, width=3, options={"bucket_bytes": 50})
    run = cluster(job, 2)
    run.commit_by(0, 1)
    run.start(2, replace(job, hold_on_load=True, member={"heal_rate": 4000}))
    first, second = run.replicas[2]

    def fetching():
        regions = sum("danaus-region" in link for link in descriptors(second.process.pid))
        return regions >= 3 or second.events("held")

    wait_until(fetching, "the transfer")
    run.replicas[0][1].kill()
    run.commit_by(1)
    run.kill(0)
    first.wait_for("held")
    second.wait_for("held")
    first.order("go on")
    run.commit_by(1)
    assert run.ask("status")["holders"] == [1]
    second.order("go on")
    run.commit_by(1, 2)
    run.finish_like_plain_pytorch()


@pytest.mark.slow
def test_sharded_replicas_give_the_same_bits_in_exact_mode(cluster):
    job = Job(ranks=2, options={"exact": True, "microbatches": 3}, dropout=0.1, pause=0)
    run = cluster(job, 2)
    run.commit_by(0, 1)
    run.restart(0).wait_for("healed")
    run.commit_by(0, 1)
    faulty = run.finish()[0]
    assert cluster(job, 1, total_steps=faulty["step"]).results()[0]["digest"] == faulty["digest"]


@pytest.mark.slow
def test_two_hundred_regroupings_leak_nothing(cluster):
    job = Job(member={"rejoin": True}, pause=0.005)
    run = cluster(job, 2)

    def regroup(rounds):
        for turn in range(rounds):
            if turn % 5 == 0:
                held_joiner(run, 2, job)
                run.kill(2)
            heals = len(run[1].events("healed"))
            run.evict(1, heals)
            run[1].wait_for("healed", heals + 1)
            run.commit_by(0, 1)
        wait_until(lambda: not run[0].resources()["regions"], "the donor to let go")
        return run[0].resources(), run[1].resources()

    run.commit_by(0, 1)
    for before, after in zip(regroup(10), regroup(100), strict=True):
        # A peer's links close a moment after it has gone; a leak would be one for each round.
        for kind in ("descriptors", "threads", "segments"):
            assert after[kind] <= before[kind] + 10, kind
        assert after["rss"] < before["rss"] + (30 << 20)
    assert len(run.events("quorum")) > 200
    run.finish()
