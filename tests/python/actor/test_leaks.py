"""Rounds of spawn, call and stop leave descriptors, threads, shared memory and RSS flat."""

import gc
import os
from pathlib import Path

import psutil
import pytest

import danaus.actor
from contract.helpers import Worker
from contract.programs import run_program
from danaus.actor import Actor, Channel, endpoint, this_host
from waiting import wait_until


def rounds(kind, count):
    class Async(Actor):
        @endpoint
        async def run(self, function, *args):
            return function(*args)

    shared = this_host().spawn_procs()
    danaus.actor.unhandled_fault_hook = lambda failure: None

    def one_round(index):
        procs = shared if kind == "actors" else this_host().spawn_procs()
        mesh = procs.spawn("worker", Async if index % 2 else Worker)
        port, receiver = Channel.open()
        mesh.run.call_one(lambda data: port.send(len(data)), bytes(1 << 20)).get()
        assert receiver.recv().get() == 1 << 20
        if kind == "crashes":
            assert mesh.run.call_one(os._exit, 1).exception()
        (mesh if kind == "actors" else procs).stop().get()

    def usage(pid):
        process = psutil.Process(pid)
        shared_maps = Path(f"/proc/{pid}/maps").read_text().count("memfd:")
        return process.num_fds(), process.num_threads(), shared_maps, process.memory_info().rss

    for index in range(50):
        one_round(index)
    pids = [os.getpid(), this_host().agent_pid, *shared.pids.get()]
    gc.collect()
    before = [usage(pid) for pid in pids]
    for index in range(count):
        one_round(index)
    gc.collect()

    # The slack is for a last round that is still being cleared away, and for pooled segments.
    def growth():
        return [
            [b - a for a, b in zip(old, usage(pid), strict=True)]
            for pid, old in zip(pids, before, strict=True)
        ]

    def is_flat():
        return all(max(counts) <= 4 and rss < 6 << 20 for *counts, rss in growth())

    try:
        wait_until(is_flat, patience=60)
    finally:
        print(growth())


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        ("actors", 1000),
        ("procs", 40),
        ("crashes", 40),
        pytest.param("procs", 1000, marks=pytest.mark.slow),
    ],
)
def test_rounds_leave_nothing_behind(tmp_path, kind, count):
    assert run_program(rounds, tmp_path, kind=kind, count=count).stderr == ""
