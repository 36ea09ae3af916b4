"""A failure reaches its owner once, with the first cause (S1), and explains itself."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time

import pytest

from contract.helpers import Worker, fail
from contract.programs import run_program
from danaus.actor import Actor, ActorError, SupervisionError, endpoint, this_host


def crash():
    print("my last words", file=sys.stderr, flush=True)
    ctypes.string_at(0)


class Parent(Actor):
    def __init__(self, depth):
        procs = this_host().spawn_procs()
        self.depth = depth
        self.child = (
            procs.spawn("middle", Parent, depth - 1) if depth else procs.spawn("leaf", Worker)
        )

    @endpoint
    def pass_down(self, function, *args):
        (self.child.pass_down if self.depth else self.child.run).broadcast(function, *args)


def test_a_crash_names_the_actor_host_pid_signal_and_last_output(new_procs, faults):
    procs = new_procs({"gpus": 2})
    workers = procs.spawn("workers", Worker)
    pid = procs.pids.get()[1]
    with pytest.raises(SupervisionError) as caught:
        workers.slice(gpus=1).run.call_one(crash).get()
    (failure,) = faults.take()
    assert (failure.mesh_name, failure.crashed_ranks) == ("workers", [1])
    assert (failure.pid, failure.signal) == (pid, signal.SIGSEGV)
    assert "SIGSEGV" in failure.cause and "\n" not in failure.cause
    assert "my last words" in failure.stderr_tail
    chain = "<root>.<contract.helpers.Worker workers{'gpus': 1/2}>"
    for part in (chain, socket.gethostname(), f"pid {pid}", "SIGSEGV", "my last words"):
        assert part in failure.report()
    assert str(caught.value) == f"workers.run() failed: {failure.report()}"


def test_the_first_cause_survives_two_owners(new_procs, faults):
    top = new_procs().spawn("top", Parent, 1)
    top.pass_down.broadcast(fail, KeyError("the first cause"))
    (failure,) = faults.take()
    assert failure.mesh_name == "top"
    assert failure.cause == "run raised KeyError: 'the first cause'"
    assert failure.signal is None
    assert "in fail\n    raise error" in failure.traceback
    first, *_, middle, last = failure.report().splitlines()
    assert " leaf> (host" in first and f"pid {failure.pid}" in first
    assert "middle> failed too" in middle and "top> failed too" in last
    assert failure.report().count("Traceback") == 1


def test_a_traceback_starts_in_the_endpoint(proc):
    worker = proc.spawn("worker", Worker)
    # The first call of an endpoint and the later ones take different paths.
    for _ in range(2):
        error = worker.run.call_one(fail, ValueError("no")).exception()
        assert "danaus/actor" not in str(error)
        assert "in run\n" in str(error)


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class Unloadable(Exception):
    def __init__(self, one, two):
        super().__init__("needs two arguments")


@pytest.mark.parametrize("make", [Unpicklable, lambda: Unloadable(1, 2)])
def test_an_exception_that_cannot_travel_still_tells_its_story(proc, make):
    error = proc.spawn("worker", Worker).run.call_one(lambda: fail(make())).exception()
    assert isinstance(error, ActorError)
    assert str(make()) in str(error) and str(make()) in str(error.exception)


def test_odd_text_in_an_error_arrives(new_procs, faults):
    new_procs().spawn("worker", Worker).run.broadcast(fail, ValueError("a\0b \udcff é"))
    (failure,) = faults.take()
    assert failure.cause == "run raised ValueError: a\\0b \\udcff é"


def test_a_proc_that_cannot_start_says_why(new_procs, faults):
    procs = new_procs(preload=["no_such_module_anywhere"])
    with pytest.raises(SupervisionError, match="no_such_module_anywhere"):
        procs.initialized.get()
    assert "no_such_module_anywhere" in faults.take()[0].report()


def test_messages_lost_with_an_actor_are_no_second_failure(new_procs, faults, gate):
    worker = new_procs().spawn("worker", Worker)
    worker.run.broadcast(lambda: (gate.wait(), fail(ValueError("once"))))
    for index in range(20):
        worker.keep.broadcast(index)
    gate.open()
    assert "once" in faults.take()[0].cause
    with pytest.raises(SupervisionError, match="once"):
        worker.keep.broadcast(0)


def many_ranks_fail():
    workers = this_host().spawn_procs({"gpus": 4}).spawn("workers", Worker)
    workers.run.broadcast(fail, ValueError("everywhere"))
    while True:
        time.sleep(1)


def test_ranks_that_fail_alike_are_printed_once(tmp_path):
    stderr = run_program(many_ranks_fail, tmp_path, status=1).stderr
    assert stderr.count("Unhandled failure") == 1


def fails_with_sigint_ignored(started_elsewhere):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    starter = threading.Thread(target=this_host)
    if started_elsewhere:
        starter.start()
        starter.join()
    busy, doomed = (this_host().spawn_procs().spawn("worker", Worker) for _ in range(2))
    call = busy.run.call_one(lambda: threading.Event().wait())
    doomed.run.broadcast(os._exit, 3)
    call.get()


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_fault_ends_a_background_job_too(tmp_path, elsewhere):
    stderr = run_program(fails_with_sigint_ignored, tmp_path, 1, started_elsewhere=elsewhere).stderr
    assert "status 3" in stderr and "KeyboardInterrupt" in stderr
