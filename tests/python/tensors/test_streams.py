"""Streams overlap, and borrows order them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from danaus import Stream, fetch_shard, get_active_stream, inspect, remote
from tensors.shards import ranks, values


def hold(gate):
    """Holds up the active stream."""
    remote(gate.wait, propagate="inspect")()


def test_one_stream_computes_and_reduces_while_another_is_held_up(active, gate):
    other = Stream("other")
    hold(gate)
    slow = fetch_shard(ranks(active).reduce("rows"))
    with other.activate():
        assert get_active_stream() is other
        fast = ranks(active).reduce("rows")
    assert (fast.stream, values(fast)) == (other, [2, 4, 2, 4])
    with pytest.raises(TimeoutError):
        slow.get(timeout=0)
    gate.open()
    assert slow.get() == 2


def test_a_borrower_sees_all_that_came_before_the_borrow(active, gate):
    x, other = torch.zeros(()), Stream("other")
    hold(gate)
    borrowed, borrow = other.borrow(x.add_(1))
    with other.activate():
        doubled = fetch_shard(borrowed * 2)
    assert (x + 1).stream is not other
    borrow.drop()
    gate.open()
    assert doubled.get() == 2


@pytest.mark.parametrize("mutable", [False, True])
def test_the_lender_waits_for_the_borrower_once_the_borrow_ends(active, gate, mutable):
    x, other = torch.ones(()), Stream("other")
    borrowed, borrow = other.borrow(x, mutable)
    with other.activate(), borrow:
        hold(gate)
        seen = (borrowed.add_(1) if mutable else borrowed + 1).clone()
    later = fetch_shard(x.mul_(10))
    with pytest.raises(TimeoutError):
        later.get(timeout=0.05)
    gate.open()
    assert (inspect(seen), later.get()) == (2, 20 if mutable else 10)


def test_a_move_may_end_on_another_stream(active):
    other = Stream("other")
    moved = ranks(active).slice_mesh(rows=0).to_mesh(active, other)
    assert (moved.stream, values(moved)) == (other, [0, 1, 0, 1])


def test_a_sender_does_not_wait_for_its_receiver(mesh, gate):
    first, second = mesh.slice(rows=0), mesh.slice(rows=1)
    with second.activate():
        hold(gate)
    x = ranks(first)
    moved = [x.add_(1).to_mesh(second) for _ in range(3)]
    assert values(x) == [3, 4]
    gate.open()
    assert list(map(values, moved)) == [[1, 2], [2, 3], [3, 4]]


def test_backward_runs_on_the_stream_of_its_tensors(active):
    with Stream("other").activate():
        x = torch.ones(3, requires_grad=True)
        loss = x[1:].sum()
        gradient = torch.ones(())
    loss.backward(gradient)
    assert (x.grad.stream, inspect(x.grad).tolist()) == (x.stream, [0, 1, 1])


def test_the_exchanges_of_several_threads_do_not_cross(mesh):
    def exchange(number):
        x = ranks(mesh) * 0 + number
        for _ in range(25):
            x = x.slice_mesh(rows=number % 2).to_mesh(mesh).reduce("cols", "max")
        return values(x)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(exchange, range(4))) == [[number] * 4 for number in range(4)]
