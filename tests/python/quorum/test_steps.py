"""Quorums, commits and the ledger, through real sockets and threads."""

import pytest

from danaus.errors import FencedError
from waiting import PATIENCE


def enter_as_joiner(member, **terms):
    """Returns once the Lighthouse has the request."""
    member.latest(PATIENCE)
    member.enter(**terms)
    member.confirm(PATIENCE)


def test_a_run_commits_each_step_and_ends(run):
    members = run.found(2, {"total_steps": 2}, microbatches=2)
    first = run.plans(members)
    assert [plan.batches for plan in first] == [(0, 1), (2, 3)]
    assert [(plan.quorum_id, plan.index, plan.last) for plan in first] == [
        (1, 0, False),
        (1, 1, False),
    ]
    members[0].vote(first[0], tokens=10, loss=1.0)
    members[1].vote(first[1], tokens=30, loss=3.0)
    assert [plan.last for plan in run.plans(members)] == [True, True]
    assert [plan.finished for plan in run.commit(members)] == ["done", "done"]

    fields = ("step", "quorum_id", "replicas", "batches", "tokens", "loss")
    assert [[event[name] for name in fields] for event in run.events("commit")] == [
        [1, 1, [0, 1], [0, 1, 2, 3], 40, 2.5],
        [2, 1, [0, 1], [4, 5, 6, 7], 0, None],
    ]


def test_no_vote_is_answered_until_all_have_voted(run):
    first, second = run.found(2)
    first.vote(first.next_plan())
    first.confirm(PATIENCE)
    with pytest.raises(TimeoutError, match="have not voted"):
        first.next_plan(0)
    second.vote(second.next_plan(), False)
    for plan in run.plans([first, second]):
        assert (plan.commits, plan.quorum_id, plan.epoch, plan.failures) == (0, 1, 2, 1)


def test_survivors_keep_their_batches_and_take_the_dead_ones_next(run):
    *survivors, victim = run.found(3, microbatches=1)
    victim.close(failed=True)
    plans = run.plans(survivors, after_epoch=1)
    assert [(plan.quorum_id, plan.batches) for plan in plans] == [(2, (0,)), (2, (1,))]
    assert [plan.batches for plan in run.commit(survivors)] == [(2,), (3,)]
    assert run.event("evicted")["reason"] == "died"


def test_exact_mode_shares_a_dead_replicas_batches_within_the_step(run):
    *survivors, victim = run.found(4, microbatches=16, exact=True)
    assert victim.next_plan().batches == (12, 13, 14, 15)
    victim.close()
    plans = run.plans(survivors, after_epoch=1)
    assert [plan.batches for plan in plans] == [
        (0, 1, 2, 3, 12),
        (4, 5, 6, 7, 13),
        (8, 9, 10, 11, 14, 15),
    ]
    plans = run.commit(survivors)
    assert plans[0].first_batch == 16
    assert [number for plan in plans for number in plan.batches] == list(range(16, 32))


def test_a_round_is_leased_and_what_a_sync_does_not_carry_stays(run):
    members = run.found(1, {"total_steps": 10}, microbatches=1, steps_per_commit=4)
    (plan,) = run.commit(members, used=3, want=5)
    assert (plan.step, plan.batches) == (4, (3, 4, 5, 6, 7))
    (plan,) = run.commit(members)
    assert (plan.steps, plan.last, plan.batches) == (2, True, (8, 9))
    assert run.commit(members)[0].step == 10


def test_a_joiner_waits_outside_and_holds_nothing_until_it_votes(run):
    (veteran,) = run.found(1, microbatches=1)
    joiner = run.connect(1, data=b"card")
    outside = joiner.latest(PATIENCE)
    assert (outside.founding, outside.index) == (False, None)
    (plan,) = run.commit([veteran])
    assert [(peer.replica, peer.data, peer.since) for peer in plan.joiners] == [(1, b"card", 0)]

    enter_as_joiner(joiner, microbatches=1, contribute=False)
    assert run.lighthouse.status()["members"] == [0]
    run.commit([veteran])
    plan = joiner.next_plan(PATIENCE)
    assert (plan.commits, plan.quorum_id, plan.batches) == (2, 2, ())
    assert [peer.holder for peer in plan.members] == [True, False]
    assert run.commit([veteran, joiner])[1].me.contributing
    assert run.event("commit")["replicas"] == [0]
    assert run.lighthouse.status()["holders"] == [0, 1]


def test_a_quorum_below_its_minimum_pauses_until_a_joiner_enters(run):
    survivor, victim = run.found(2, {"min_replicas": 2})
    victim.close()
    (plan,) = run.plans([survivor], after_epoch=1)
    assert plan.paused
    survivor.vote(plan)
    joiner = run.connect(1, incarnation=2)
    enter_as_joiner(joiner)
    assert [(plan.commits, plan.paused) for plan in run.plans([survivor, joiner])] == [
        (0, False)
    ] * 2


def test_a_replica_is_all_its_ranks(run):
    run.serve(replicas=1)
    ranks = [run.connect(None, 77, rank=rank, ranks=2, data=b"%d" % rank) for rank in range(2)]
    for member in ranks:
        member.enter()
    plans = run.commit(ranks, tokens=5)
    assert [plan.me.data for plan in plans] == [b"0", b"1"]
    assert ranks[0].siblings == (b"0", b"1")
    assert run.event("commit")["tokens"] == 10
    ranks[0].close()
    run.event("evicted")
    with pytest.raises(FencedError, match="evicted: left"):
        ranks[1].confirm(PATIENCE)


def test_a_rank_hears_of_the_last_commit_although_its_sibling_has_left(run):
    run.serve(replicas=1)
    quick, slow = ranks = [run.connect(0, rank=rank, ranks=2) for rank in range(2)]
    for member in ranks:
        member.enter()
    for member in ranks:
        member.vote(member.next_plan(PATIENCE))
    quick.next_plan(PATIENCE)
    quick.close()
    run.event("evicted")
    with pytest.raises(FencedError):
        slow.confirm(PATIENCE)
    assert slow.next_plan(0).commits == 1
    with pytest.raises(FencedError):
        slow.next_plan(0)


@pytest.mark.parametrize(
    ("offers", "holders"),
    [
        ([{}, {}], [0, 1]),
        ([{"init_sync": True}] * 2, [0]),
        ([{"commits": 3, "init_sync": True}] * 2, [0, 1]),
        ([{"commits": 3}, {"commits": 5}], [1]),
    ],
)
def test_the_furthest_founders_hold_the_state(run, offers, holders):
    run.serve(replicas=2)
    members = [run.connect(replica) for replica in range(2)]
    for member, offer in zip(members, offers, strict=True):
        member.enter(**offer)
    plan, _ = run.plans(members)
    assert [peer.replica for peer in plan.members if peer.holder] == holders


@pytest.mark.parametrize("way", ["join_timeout", "give_up"])
def test_the_first_quorum_goes_ahead_without_a_straggler(run, way):
    run.serve(replicas=2, join_timeout=0.05 if way == "join_timeout" else None)
    member = run.connect(0)
    enter_as_joiner(member)
    if way == "give_up":
        assert run.lighthouse.status()["members"] == []
        run.lighthouse.give_up(1)
    assert len(member.next_plan(PATIENCE).members) == 1


def test_losing_every_holder_goes_back_to_a_checkpoint_and_its_ledger(run):
    survivor, victim = run.found(2, microbatches=1)
    run.commit([survivor, victim])
    survivor.close()
    run.plans([victim], after_epoch=1)
    checkpoint = run.commit([victim])[0].position
    run.commit([victim])
    joiner = run.connect(0, incarnation=2)
    joiner.latest(PATIENCE)
    victim.close(failed=True)
    assert run.event("state_lost")["step"] == 3
    with pytest.raises(FencedError, match="evicted: state_lost"):
        joiner.confirm(PATIENCE)

    founders = [run.connect(replica, incarnation=3) for replica in range(2)]
    for member in founders:
        assert member.latest(PATIENCE).founding
    for member in founders:
        member.enter(position=checkpoint, microbatches=1)
    assert [(plan.step, plan.batches) for plan in run.plans(founders)] == [(2, (2,)), (2, (4,))]
    assert run.event("founded")["step"] == 2


def test_a_stop_ends_all_replicas_at_one_commit(run):
    members = run.found(2, steps_per_commit=20)
    run.lighthouse.request_stop()
    assert all(plan.last for plan in run.plans(members, after_epoch=1))
    assert [(plan.step, plan.finished) for plan in run.commit(members)] == [(20, "stopped")] * 2


def test_a_replica_that_comes_after_the_end_finds_the_holders(run):
    members = run.found(1, {"total_steps": 1})
    run.commit(members)
    plan = run.connect(1).next_plan(PATIENCE)
    assert (plan.finished, plan.step, plan.members[0].holder) == ("done", 1, True)
    members[0].close()
    run.event("evicted")
    assert not run.events("state_lost")


def vote_nan(run, members, culprit, **vote):
    for member, plan in zip(members, run.plans(members), strict=True):
        member.vote(plan, member is not culprit, nonfinite=member is culprit, **vote)


def test_a_nan_is_retried_elsewhere_and_then_held_against_its_replica(run):
    healthy, faulty = members = run.found(2, microbatches=1)
    vote_nan(run, members, faulty)
    plans = run.plans(members)
    assert [(plan.commits, plan.batches, plan.deal) for plan in plans] == [
        (0, (0, 1), 0),
        (0, (), 1),
    ]
    named = run.event("nonfinite")
    assert (named["replica"], named["microbatch"]) == (1, 1)
    faulty.vote(plans[1])
    run.commit([healthy])
    with pytest.raises(FencedError, match="evicted: nan"):
        faulty.next_plan(PATIENCE)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_microbatch_that_fails_twice_ends_the_run_with_nobody_blamed(run, replicas):
    members = run.found(replicas, microbatches=2)
    vote_nan(run, members, members[0], microbatch=1)
    vote_nan(run, members, members[-1], microbatch=1)
    assert {(plan.finished, plan.poisoned) for plan in run.plans(members)} == {("poisoned", 1)}
    poisoned = run.event("poisoned")
    assert (poisoned["step"], poisoned["microbatch"]) == (1, 1)
    assert not run.events("evicted")


def test_with_no_ledger_only_a_second_nan_in_a_row_evicts(run):
    _, faulty = members = run.found(2)
    vote_nan(run, members, faulty)
    run.commit(members)
    vote_nan(run, members, faulty)
    vote_nan(run, members, faulty)
    with pytest.raises(FencedError, match="evicted: nan"):
        faulty.next_plan(PATIENCE)
    assert len(run.events("nonfinite")) == 3


def test_a_diverged_replica_is_evicted_before_its_gradient_commits(run):
    members = run.found(3)
    for member, digest in zip(members, [2**64 - 1, 5, 5], strict=True):
        member.vote(member.next_plan(), digest=digest)
    with pytest.raises(FencedError, match="evicted: diverged"):
        members[0].next_plan(PATIENCE)
    assert [plan.commits for plan in run.plans(members[1:])] == [0, 0]


def test_old_incarnations_are_fenced(run):
    _, old = run.found(2)
    run.connect(1, incarnation=2).latest(PATIENCE)
    run.lighthouse.confirm_dead(2, 1)
    run.lighthouse.confirm_dead(1, 1)
    for member, reason in [
        (old, "replaced"),
        (run.connect(1), "replaced"),
        (run.connect(2), "died"),
    ]:
        with pytest.raises(FencedError, match=f"evicted: {reason}"):
            member.confirm(PATIENCE)
    assert run.lighthouse.status()["joiners"] == [1]


def test_a_replica_that_does_not_fit_the_run_is_refused(run):
    run.found(1, microbatches=1)
    with pytest.raises(ValueError, match="has 2 ranks, and the others have 1"):
        run.connect(1, ranks=2).latest(PATIENCE)
    with pytest.raises(ValueError, match="already rank 0 of replica 0"):
        run.connect(0).latest(PATIENCE)
    other_terms = run.connect(2)
    other_terms.enter(microbatches=2, at_once=True)
    with pytest.raises(ValueError, match="do not fit the run"):
        other_terms.next_plan(PATIENCE)
    assert run.lighthouse.status()["quorum_id"] == 1


def test_a_joiner_learns_the_usual_time_between_commits(run):
    members = run.found(1)
    assert members[0].latest().step_seconds == 0
    run.commit(members)
    assert 0 < run.connect(1).latest(PATIENCE).step_seconds < PATIENCE
