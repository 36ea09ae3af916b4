"""What `danaus.ft` does only for tensors on a GPU, and needs no driver for."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch

from danaus import _collective, _gpu
from danaus.ft._reduction import Reduction
from danaus.ft._tensors import witness_of
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Commit, Decision, Outcome, Step

ALONE = Step(0, 0, 1, 1, 1, (0,), 0, (0,), (2,), 0, 0, False)


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_gpu, "holds", lambda tensor: True)


class Scripted:
    """A member that is given these steps, one after each vote, and then commits."""

    def __init__(self, *steps):
        self._steps, self.votes = list(steps), []
        self.group = _collective.Group()
        self.group.configure(1, [self.group.address])

    def set_terms(self, replay, **_):
        self.replay = replay

    def begin(self):
        return self._steps[0]

    refresh = begin

    def goes_on(self):
        return True

    def wait(self, work):
        work.wait()
        return True

    def vote(self, **ballot):
        self.votes.append(ballot)
        del self._steps[0]
        if self._steps:
            return Decision(Outcome.REDO, self._steps[0])
        self.result = torch.cat(self.replay.result(0)).tolist()
        return Decision(Outcome.COMMIT, None, Commit(1, 1, (0,), 0, None, b"", False))


def one_step(member, factor=1.0):
    """Microbatch n has n tokens and a gradient of n. Gives the gradient that is applied."""
    weight, applied = torch.ones(3, requires_grad=True), []
    sync = DataParallel(member, [weight], lambda _: applied.append(weight.grad.tolist()))
    sync.step(lambda number: (weight.sum() * number * factor, number))
    assert applied == [member.result] or math.isnan(factor)
    return applied[0][0]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([], 2),
        ([{"epoch": 2}], 2),
        ([{"epoch": 2, "replicas": (0, 1)}], 2),
        ([{"epoch": 2, "batches": (2, 6)}], (2 * 2 + 6 * 6) / 8),
    ],
    ids=["alone", "again", "joined", "dealt more"],
)
def test_a_lone_replicas_gradient_is_right_whatever_follows(later, expected):
    member = Scripted(ALONE, *(dataclasses.replace(ALONE, **change) for change in later))
    assert one_step(member) == expected
    assert member.votes[0] == {"tokens": 2, "loss": 6, "used": None}


def test_a_lone_replica_names_its_nonfinite_microbatch():
    one_step(member := Scripted(ALONE), math.nan)
    assert member.votes == [{"nonfinite": True, "batch": 2}]


@pytest.mark.parametrize(
    ("own", "average", "verdict"),
    [
        (1.0, 3e38, "tokens"),
        (1.0, math.nan, "reject"),
        (math.nan, math.nan, "nonfinite"),
        (3e38, math.inf, "nonfinite"),
    ],
    ids=["large", "another's", "its own", "overflow"],
)
def test_what_the_library_has_added_is_checked(own, average, verdict):
    member = Scripted(ALONE, ALONE)
    done = SimpleNamespace(wait=list, direct=True, detour="", finite=True, weight=2.0)
    member.group = SimpleNamespace(allreduce=lambda *_, **__: done)
    reduction = Reduction(member, dataclasses.replace(ALONE, replicas=(0, 1)))
    reduction.average(torch.full([4], own), torch.full([4], average), weight=1)
    reduction.vote(lambda: 7, 1, lambda: None)
    assert verdict in member.votes[0]


@pytest.mark.parametrize("length", [0, 5, 8192, 20_001])
def test_a_witness_changes_with_any_element_and_not_with_the_address(length):
    values = torch.randn(length + 1, generator=torch.Generator().manual_seed(0)).bfloat16()[1:]
    witness = witness_of(values).tobytes()
    assert witness == witness_of(values.clone()).tobytes()
    assert len(witness) < 16384
    for index in range(0, length, 997):
        flipped = values.clone()
        flipped.view(torch.int16)[index] ^= 1 << index % 15
        assert witness_of(flipped).tobytes() != witness
