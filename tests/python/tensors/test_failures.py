"""Errors on the procs, deaths, and memory."""

import ctypes
import gc
import os
import signal
import sys
import threading
import weakref

import pytest
import torch

from danaus import RemoteException, Stream, compile, fetch_shard, inspect, remote
from danaus.actor import SupervisionError
from danaus.tensors import _engine, _transfers
from tensors.shards import ranks, shards, values
from waiting import wait_until


def copy_or_fail(x, where):
    if x == where:
        raise LookupError(f"no value for {where}")
    return x.clone()


def failing_on(mesh, rank):
    return remote(copy_or_fail, propagate=lambda x, where: x.clone())(ranks(mesh), rank)


def spoiled_ranks(tensor):
    fetches = [fetch_shard(tensor, rows=row, cols=col) for row in range(2) for col in range(2)]
    errors = [fetch.exception() for fetch in fetches]
    assert all(isinstance(error, RemoteException | None) for error in errors)
    return [rank for rank, error in enumerate(errors) if error]


def test_an_error_shows_both_tracebacks(active):
    bad = failing_on(active, 2)
    with pytest.raises(RemoteException) as caught:
        inspect((bad + 1).reduce("rows"))
    error = caught.value
    assert "bad = failing_on(active, 2)" in error.controller_traceback
    assert 'raise LookupError(f"no value for {where}")' in error.worker_traceback
    assert error.controller_traceback in str(error)
    assert error.worker_traceback.rstrip() in str(error)
    assert (error.rank, repr(error.exception)) == (6, "LookupError('no value for 2')")


def test_an_error_spoils_only_what_depends_on_it(active):
    good, bad = ranks(active), failing_on(active, 1)
    written, untouched = torch.zeros(2), torch.zeros(2)
    view = written[1:]
    written[:1].add_(bad)
    borrowed, _ = Stream("other").borrow(written)
    dependants = [
        (bad * good, [1]),
        (view, [1]),
        (borrowed, [1]),
        (bad.reduce("rows"), [1, 3]),
        (bad.reduce("cols", "stack"), [0, 1]),
        (bad.expand(2).reduce("cols", "stack", scatter=True), [0, 1]),
        (bad.reduce("rows", out=good.clone()), [1, 3]),
        (good.reduce("rows", out=bad.clone()), [1]),
        (bad.slice_mesh(rows=0, cols=1).to_mesh(active), [0, 1, 2, 3]),
        (bad.slice_mesh(cols=1).to_mesh(active), [0, 1]),
        (bad.slice_mesh(rows=1).to_mesh(active), []),
        (untouched, []),
        (good.reduce(("rows", "cols")), []),
    ]
    assert [spoiled_ranks(tensor) for tensor, _ in dependants] == [where for _, where in dependants]


def test_a_function_that_fails_half_way_spoils_what_it_wrote_to(active):
    @remote(propagate="inspect")
    def write_then_fail(written, read):
        written.add_(read)
        raise LookupError

    written, read = torch.zeros(1), torch.ones(1)
    write_then_fail(written, read)
    assert (spoiled_ranks(written), spoiled_ranks(read)) == ([0, 1, 2, 3], [])


@pytest.mark.parametrize(
    ("issue", "text"),
    [
        (lambda: torch.zeros(1 << 60), "allocate"),
        (lambda: torch.ones(1).expand(1 << 59).reduce("rows"), "allocate"),
        (lambda: (x := torch.ones(1).expand(1 << 59)).to_mesh(x.mesh), "allocate"),
        (lambda: remote(lambda: torch.ones(2), propagate=lambda: torch.ones(3))(), r"\[2\].*\[3\]"),
        (lambda: remote(lambda: None, propagate=lambda: torch.ones(3))(), "returned 0 tensors"),
        (lambda: remote("os.missing", propagate=lambda: torch.ones(3))(), "missing"),
        (lambda: remote(sys.exit, propagate=lambda: torch.ones(3))(), "SystemExit"),
        (lambda: remote(lambda: 1 / 0)(), "ZeroDivisionError"),
        (lambda: remote(threading.Lock).call().get(), "cannot pickle"),
    ],
)
def test_the_mesh_outlives_any_failure_of_an_operation(active, issue, text):
    with pytest.raises(RemoteException, match=text):
        inspect(issue())
    assert values(ranks(active).reduce("rows").to_mesh(active)) == [2, 4, 2, 4]


def test_a_receiver_with_no_memory_leaves_the_link_usable(mesh):
    def refuse_once():
        def refuse(self):
            del _transfers.Receive._empty
            raise MemoryError("no room")

        _transfers.Receive._empty = refuse

    first, second = mesh.slice(rows=0), mesh.slice(rows=1)
    with second.activate():
        remote(refuse_once).broadcast()
    with first.activate():
        x = torch.ones(_transfers._PIECE_BYTES // 4 + 1)
    lost, kept = x.to_mesh(second), x[:2].to_mesh(second)
    with pytest.raises(RemoteException, match="no room"):
        inspect(lost)
    assert values(kept) == [[1, 1]] * 2


def test_an_error_on_which_nothing_depends_is_logged(own_procs, tmp_path):
    with own_procs({"gpus": 1}, log_dir=tmp_path).activate():
        remote(lambda: 1 / 0).broadcast()
    wait_until(lambda: "ZeroDivisionError" in (tmp_path / "procs.0.log").read_text())


@pytest.mark.parametrize("have_met", [False, True])
def test_a_killed_proc_fails_what_waits_for_it_and_no_more(own_procs, gate, faults, have_met):
    procs = own_procs({"gpus": 3})
    victim, survivors = procs.slice(gpus=2), procs.slice(gpus=slice(2))

    def exchange():
        return x.reduce("gpus"), x.slice_mesh(gpus=2).to_mesh(survivors)

    x, pid = ranks(procs), procs.pids.get()[2]
    if have_met:
        shards(exchange()[1])
    else:
        os.kill(pid, signal.SIGSTOP)
    with victim.activate():
        remote(gate.wait, propagate="inspect")()
    x.slice_mesh(gpus=0).to_mesh(victim)
    from_victim, dependants = fetch_shard(x, gpus=2), list(map(fetch_shard, exchange()))
    os.kill(pid, signal.SIGKILL)

    with pytest.raises(SupervisionError, match="SIGKILL"):
        from_victim.get()
    for fetch in dependants:
        with pytest.raises(RemoteException, match=r"the exchange among procs \[.*2.*\] failed"):
            fetch.get()
    (fault,) = faults.take()
    assert (fault.mesh_name, fault.crashed_ranks, fault.signal) == ("procs", [2], signal.SIGKILL)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        inspect(x, gpus=2)
    with pytest.raises(RemoteException, match="exchange"):
        inspect(x.reduce("gpus"))
    assert values((x + 1).slice_mesh(gpus=slice(2)).to_mesh(survivors).reduce("gpus")) == [3, 3]


def test_the_living_part_of_a_mesh_can_be_activated_after_a_death(own_procs, faults):
    procs = own_procs({"gpus": 2})
    os.kill(procs.pids.get()[0], signal.SIGKILL)
    faults.take()
    with procs.activate():
        assert inspect(torch.ones(()), gpus=1) == 1


def test_stopped_procs_finish_what_was_issued_and_then_refuse(own_procs, journal):
    procs = own_procs({"gpus": 2})
    x = ranks(procs)
    remote(lambda x: journal.write(x.item())).broadcast(x + 1)
    procs.stop().get()
    assert sorted(journal.lines()) == ["1", "2"]
    with pytest.raises(SupervisionError, match="stopped"):
        inspect(x + 1)
    with pytest.raises(RuntimeError, match="stopped"), procs.activate():
        pass


@remote(propagate="inspect")
def watch(x, path):
    weakref.finalize(x.untyped_storage(), path.touch)


@pytest.mark.parametrize("how", ["del", "drop", "graph", "replay"])
def test_memory_is_freed_on_the_procs_without_a_further_call(mesh, tmp_path, how):
    freed = tmp_path / "freed"
    with mesh.slice(rows=0, cols=0).activate():
        if how == "replay":
            compile(lambda: watch(torch.ones(4), freed))()
        else:
            x = torch.ones(4)
            watch(x, freed)
            holder = (x * torch.ones(4, requires_grad=True)).sum() if how == "graph" else x[1:]
            del x
            inspect(holder)
            assert not freed.exists()
            if how == "drop":
                holder.drop()
            else:
                del holder
    wait_until(freed.exists)


def test_the_controller_waits_once_it_is_far_ahead(own_procs, gate, monkeypatch):
    monkeypatch.setattr(_engine, "_WINDOW_BYTES", 1 << 12)
    with own_procs({"gpus": 1}).activate():
        x = torch.zeros(())
        remote(gate.wait, propagate="inspect")()
    engine = x._handle.memory.place.engine

    def add():
        for _ in range(3 * _engine._BATCH_INSTRUCTIONS):
            x.add_(1)

    thread = threading.Thread(target=add)
    thread.start()
    wait_until(lambda: engine.room == 0)
    thread.join(0.5)
    assert thread.is_alive()
    gate.open()
    thread.join()
    assert inspect(x) == 3 * _engine._BATCH_INSTRUCTIONS


def bytes_in_use():
    """By Python's allocator and by the C library's, neither of which need give memory back."""

    class Statistics(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Statistics
    mapped, in_heap = (mallinfo().counts[index] for index in (4, 7))
    return mapped + in_heap + 32 * sys.getallocatedblocks()


def test_a_hundred_thousand_operations_leave_memory_flat(own_procs):
    def churn(operations):
        x = torch.ones(256)
        for turn in range(operations // 5):
            x = (x * (turn + 0.5)).view(16, 16).add_(1).tanh().flatten()
            if turn % 100 == 0:
                stream = Stream("brief")
                with stream.borrow(x)[1]:
                    x = x.reduce("gpus", "avg").slice_mesh(gpus=0).to_mesh(procs)
        return [*remote(bytes_in_use).call().get().values(), bytes_in_use()]

    procs = own_procs({"gpus": 2})
    with procs.activate():
        before, after = churn(5_000), churn(100_000)
    # Less than 10 bytes for each operation.
    assert max(late - early for early, late in zip(before, after, strict=True)) < 1_000_000
