"""Recording and replaying."""

import pytest
import torch

from danaus import RemoteException, Stream, compile, inspect, remote
from tensors.shards import ranks, values


def test_a_replay_runs_no_python_and_sees_new_data(active):
    calls, total = [], torch.zeros(())

    @compile
    def step(x, scale):
        calls.append(scale)
        total.add_(x.reduce("rows") * scale)
        return {"view": x[None], "same": x, "total": total, "copy": total.clone(), "scale": scale}

    for turn in range(1, 5):
        x = ranks(active) + 0
        result = step(x, 1)
        assert values(result["copy"]) == [2 * turn, 4 * turn] * 2
    assert calls == [1, 1]
    assert (result["same"] is x, result["total"] is total, result["scale"]) == (True, True, 1)
    x.drop()
    assert (result["view"].dropped, result["copy"].dropped) == (True, False)


def test_other_values_metadata_or_aliasing_are_recorded_anew(active):
    calls = []

    @compile(verify=False)
    def add(x, y, scale):
        calls.append(scale)
        return x.add_(scale) + y

    x = torch.zeros(2)
    cases = [(x, x.clone(), 1), (x, x.clone(), 1.0), (x, x, 1), (x, x[:], 1), (x[:1], x[1:], 1)]
    results = [inspect(add(*case)).tolist() for case in cases + cases]
    assert len(calls) == 5
    assert results[:5] == [[1, 1], [2, 2], [6, 6], [8, 8], [9]]
    assert results[5:] == [[6, 5], [7, 6], [16, 14], [18, 16], [18]]


def test_a_captured_tensor_is_not_mistaken_for_an_argument(active):
    captured = torch.ones(2)
    subtract = compile(lambda x: x - captured, verify=False)
    assert inspect([subtract(captured), subtract(captured * 3)])[1].tolist() == [2, 2]
    captured.unsqueeze_(0)
    assert subtract(torch.ones(2)).shape == (1, 2)
    captured.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        subtract(torch.ones(2))


@pytest.mark.parametrize(
    "varying",
    [
        lambda x, turn: x + turn,
        lambda x, turn: x.neg() if turn else x.abs(),
        lambda x, turn: (x.neg(), x.abs())[turn],
        lambda x, turn: (x.neg(), turn),
        lambda x, turn: x.neg().neg() if turn else x.neg(),
    ],
)
def test_verify_finds_a_function_that_diverges(active, varying):
    turns = iter(range(2))
    function, x = compile(lambda x: varying(x, next(turns))), torch.ones(2)
    function(x)
    with pytest.raises(RuntimeError, match="diverges"):
        function(x)


def test_a_replay_has_streams_moves_functions_and_fresh_random_numbers(active):
    other, row = Stream("other"), active.slice(rows=0)
    double = remote(lambda x: x * 2)
    noise = compile(lambda: torch.rand(4))

    @compile
    def everything(x):
        borrowed, borrow = other.borrow(x)
        with other.activate(), borrow:
            moved = borrowed.slice_mesh(rows=1).to_mesh(row, x.stream)
        return double(moved), noise()

    results = [everything(ranks(active) + turn) for turn in range(3)]
    assert [values(moved) for moved, _ in results] == [[4, 6], [6, 8], [8, 10]]
    assert len({tuple(each) for _, drawn in results for each in values(drawn)}) == 12


def test_a_whole_training_step_can_be_replayed(active):
    weight = torch.ones(2, requires_grad=True)

    @compile
    def step():
        loss = weight.square().sum()
        weight.data -= 0.25 * torch.autograd.grad(loss, weight)[0]
        return loss

    losses = [step() for _ in range(3)]
    assert not losses[0].requires_grad
    assert inspect(losses) == [2, 0.5, 0.125]


def test_a_replay_keeps_its_tracebacks_and_spoils_only_dependants(active):
    @compile
    def pick(x, index):
        return x.index_select(0, index), x + 1

    picked, other = pick(torch.ones(2), torch.tensor([5]))
    assert inspect(other).tolist() == [2, 2]
    with pytest.raises(RemoteException, match=r"return x.index_select\(0, index\)"):
        inspect(picked)


@pytest.mark.parametrize(
    ("body", "kind", "text"),
    [
        (inspect, RuntimeError, "cannot fetch"),
        (lambda x: x.sum().item(), RuntimeError, "known only to the procs"),
        (lambda x: x.drop(), RuntimeError, "cannot drop"),
        (lambda x: x.unsqueeze_(0), RuntimeError, "cannot change the shape"),
        (lambda x: Stream("other").borrow(x), TypeError, "BORROWED"),
    ],
)
def test_what_cannot_be_replayed_is_refused_and_leaves_no_trace(active, body, kind, text):
    x, leaked = torch.ones(2), []
    with pytest.raises(kind, match=text):
        compile(lambda y: leaked.append(x.add_(1)[:1]) or body(x))(x)
    assert inspect(x.mul_(3)).tolist() == [3, 3]
    with pytest.raises(TypeError, match=r"DROPPED.*did not return it"):
        leaked[0] + 1
