"""Members in loops of the user's own, as threads of one process."""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from danaus._quorum import Lighthouse
from danaus.errors import ClosedError, PeerError
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member, Outcome
from danaus.ft.rounds import DiLoCo, LocalSGD
from danaus.ft.sampler import LedgerSampler
from waiting import PATIENCE, wait_until


class Run:
    def __init__(self, pool, **options):
        patient = {"heartbeat_timeout": 10 * PATIENCE, "hang_timeout": 10 * PATIENCE}
        self.lighthouse = Lighthouse(join_timeout=None, **patient, **options)
        self.members, self._pool = [], pool

    def member(self, replica, state=None, **options):
        member = Member(self.lighthouse.address, replica=replica, **options)
        self.members.append(member)
        if state is not None:
            member.register("state", state.update, state.copy)
        return member

    def submit(self, *call):
        return self._pool.submit(*call)

    def together(self, *calls):
        return [future.result(PATIENCE) for future in [self.submit(call) for call in calls]]


@pytest.fixture
def start():
    runs = []
    with ThreadPoolExecutor(4) as pool:
        yield lambda **options: runs.append(Run(pool, **options)) or runs[-1]
        for run in runs:
            for member in run.members:
                member.close()
            run.lighthouse.close()


def test_a_member_with_no_state_fails_at_the_start(start):
    with pytest.raises(ValueError, match="no state is registered"):
        start().member(0).begin()


def test_state_that_cannot_be_sent_fails_at_the_start(start):
    with pytest.raises(TypeError, match="'state' cannot be sent"):
        start().member(0, {"lock": threading.Lock()}).begin()


@pytest.mark.parametrize(
    "options", [{"ranks": 2}, {"heal_rate": 0}, {"log_bytes": -1}, {"digest_every": -1}]
)
def test_bad_options_are_refused(start, options):
    with pytest.raises(ValueError):
        start().member(0, **options)


def test_calls_out_of_order_say_so(start):
    member = start().member(0, {})
    with pytest.raises(RuntimeError, match="call begin first"):
        member.vote()
    with pytest.raises(ValueError, match="already registered"):
        member.register("state", print, dict)
    assert member.begin() is member.begin()
    with pytest.raises(RuntimeError, match="already joined"):
        member.join()
    with pytest.raises(RuntimeError, match="cannot change"):
        member.use_ledger()
    member.close()
    assert not member.confirm()
    with pytest.raises(ClosedError):
        member.begin()


@pytest.mark.parametrize("shared", [False, True])
def test_any_tree_of_tensors_survives_a_heal(start, shared):
    tied = torch.arange(3.0)
    tensors = {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "transposed": torch.arange(6).view(2, 3).t(),
        "expanded": torch.ones(1).expand(5),
        "half": torch.randn(300_000).bfloat16(),
        "flags": torch.tensor([True, False]),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "sparse": torch.eye(2).to_sparse(),
        3: (tied, [tied]),
        (1, 2): torch.ones(1),
    }
    sent = {"tensors": tensors, "object": argparse.Namespace(rate=0.1, hidden=torch.ones(2))}
    got, in_place = {}, [torch.arange(6.0).view(2, 3), torch.zeros(3, 2).t()]
    run = start(replicas=2)
    members = [run.member(replica, init_sync=True) for replica in range(2)]
    for member, state, tensor in zip(members, (sent, got), in_place, strict=True):
        member.register("state", state.update, state.copy, shared=shared)
        member.register_tensors({"strided": tensor}, shared=shared)
    run.together(*(member.begin for member in members))
    torch.testing.assert_close(got["tensors"], tensors, rtol=0, atol=0)
    torch.testing.assert_close(vars(got["object"]), vars(sent["object"]))
    assert torch.equal(*in_place)


def test_the_furthest_checkpoint_founds_the_run(start):
    first = start().member(0, {})
    first.use_ledger()
    for _ in range(3):
        first.begin()
        commit = first.vote().commit
    run, states = start(replicas=2), [{"from": "nothing"}, {"from": "a checkpoint"}]
    behind, ahead = (run.member(replica, state) for replica, state in enumerate(states))
    for member in behind, ahead:
        member.use_ledger()
    run.together(behind.join, lambda: ahead.join(lambda: commit.ledger))
    assert states[0] == {"from": "a checkpoint"}
    assert [(step.number, step.batches) for step in (behind.begin(), ahead.begin())] == [
        (3, (3,)),
        (3, (4,)),
    ]


def test_one_vote_against_rejects_the_step_for_all(start):
    run = start(replicas=2)
    first, second = run.member(0, {}), run.member(1, {})
    run.together(first.begin, second.begin)
    decisions = run.together(first.vote, lambda: second.vote(reject=True))
    assert [decision.outcome for decision in decisions] == [Outcome.REJECT] * 2
    voted = run.submit(first.vote)
    second.close()
    assert voted.result(PATIENCE).outcome is Outcome.REDO
    assert first.vote().commit.replicas == (0,)


def test_a_donor_that_cannot_save_fails_the_joiner_and_goes_on(start, caplog):
    run, state = start(), {}
    donor = run.member(0, state)
    donor.begin()
    state["lock"] = threading.Lock()
    begun = run.submit(run.member(1, {}).begin)
    wait_until(lambda: donor.vote(reject=True) and begun.done(), "the joiner's failure")
    with pytest.raises(PeerError, match="cannot heal"):
        begun.result(PATIENCE)
    wait_until(lambda: donor.vote(reject=True).step.replicas == (0,), "the joiner to leave")
    assert donor.vote().commit
    assert "cannot be sent" in caplog.text


def test_a_joiner_whose_loader_fails_never_holds_the_state(start):
    run = start()
    donor = run.member(0, {})
    donor.begin()
    joiner = run.member(1)
    joiner.register("state", lambda _: 1 / 0, dict)
    begun = run.submit(joiner.begin)
    wait_until(lambda: donor.vote(reject=True) and begun.done(), "the joiner's failure")
    assert isinstance(begun.exception(), ZeroDivisionError)
    assert run.lighthouse.status()["holders"] == [0]


def test_a_vote_whose_outcome_goes_unheard_takes_the_member_out(start):
    run = start(replicas=2)
    impatient, slow = run.member(0, {}), run.member(1, {})
    run.together(impatient.begin, slow.begin)
    impatient._quorum_timeout = 0
    with pytest.raises(TimeoutError):
        impatient.vote()
    wait_until(lambda: run.lighthouse.status()["members"] == [1], "the eviction")


def test_buckets_are_reduced_while_backward_runs(start):
    run = start(replicas=2, total_steps=1)

    def train(replica):
        member = run.member(replica, {})
        early, late = (torch.nn.Parameter(torch.ones(1000)) for _ in range(2))
        sync = DataParallel(member, [early, late], print, bucket_bytes=1)

        def forward(_):
            hidden = early * 2
            hidden.register_hook(lambda g: wait_until(lambda: member.group.bytes_received) and g)
            return (hidden * late).mean(), 1

        return sync.step(forward)

    assert all(commit.last for commit in run.together(lambda: train(0), lambda: train(1)))


@pytest.mark.parametrize("overlap", [True, False])
def test_a_gradient_that_comes_twice_needs_overlap_off(start, overlap):
    first, twice, unused = (torch.nn.Parameter(torch.ones(1)) for _ in range(3))
    seen = []
    sync = DataParallel(
        start().member(0, {}),
        [unused, first, twice],
        lambda _: seen.extend(p.grad.item() for p in (first, twice, unused)),
        bucket_bytes=1,
        overlap=overlap,
    )

    def forward(_):
        return (checkpoint(twice.mul, first, use_reentrant=True) * twice).sum(), 3

    if overlap:
        with pytest.raises(RuntimeError, match="overlap=False"):
            sync.step(forward)
    else:
        sync.step(forward)
        assert seen == [1, 2, 0]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sync_every": 3}, "multiple"),
        ({"sync_every": 0}, "multiple"),
        ({"sync_every": 4, "delay": 2}, "delay"),
        ({"sync_every": 4, "alpha": 1.5}, "alpha"),
        ({"sync_every": 4, "outer": []}, "outer optimizers"),
        ({"sync_every": 4, "bucket_bytes": 0}, "bucket_bytes"),
    ],
)
def test_diloco_refuses_bad_options(start, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        DiLoCo(start().member(0), [[torch.ones(1)], [torch.ones(1)]], **options)


def test_changes_too_small_for_eight_bits_add_up_over_the_rounds(start):
    run = start(replicas=2, total_steps=200)
    change = torch.tensor([1.0] + [1e-3] * 255)

    def train(replica):
        weights = torch.zeros(256)
        sync = LocalSGD(run.member(replica), [weights], sync_every=1, quantize=True)
        while sync.begin():
            weights += change
            sync.end()
        return weights

    for weights in run.together(lambda: train(0), lambda: train(1)):
        torch.testing.assert_close(weights, 200 * change, rtol=0, atol=0.02)


def test_a_sampler_covers_each_epoch_once_across_ranks(start):
    run = start()
    members = [run.member(0, rank=rank, ranks=2, incarnation=1) for rank in range(2)]
    samplers = [LedgerSampler(range(10), member, 4) for member in members]
    drawn = [index for n in range(5) for sampler in samplers for index in sampler.indices(n)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]
    assert samplers[1].indices(0) == drawn[2:4]
    assert [samplers[0].epoch(number) for number in range(5)] == [0, 0, 0, 1, 1]
    with pytest.raises(ValueError, match="multiple"):
        LedgerSampler(range(10), members[0], 3)


def test_a_samplers_order_never_changes(start):
    """A stored ledger names microbatches by number."""
    sampler = LedgerSampler(range(1000), start().member(0), 4, seed=7)
    assert [sampler.indices(0), sampler.indices(251)] == [[386, 89, 295, 987], [529, 806, 46, 636]]


def test_a_loop_of_ones_own_trains_on_a_lost_replicas_samples(start):
    run = start(replicas=2, total_steps=6)

    def train(replica, steps):
        member, trained = run.member(replica, {}), []
        sampler = LedgerSampler(range(24), member, 3)
        for samples in DataLoader(range(24), batch_sampler=sampler):
            if member.step == steps:
                break
            if member.vote().commit:
                trained += samples.tolist()
        member.close()
        return trained

    survivor, lost = run.together(lambda: train(0, None), lambda: train(1, 2))
    assert sorted(survivor + lost) == list(range(24))


def test_a_sampler_refuses_to_draw_ahead(start):
    draws = iter(LedgerSampler(range(4), start().member(0, {}), 2))
    next(draws)
    with pytest.raises(RuntimeError, match="one item for each step"):
        next(draws)
