"""No call waits on something dead (M2), and nothing outlives its owner (S2)."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from contract.helpers import Worker, is_running, wait_for_exit
from contract.programs import finish_program, run_program, start_program
from danaus.actor import Actor, SupervisionError, endpoint, shutdown_context, this_host
from waiting import wait_until


def hold_the_gil(journal):
    journal.write("holding")
    ctypes.PyDLL(None).sleep(3600)


def test_kill_ends_procs_that_are_frozen_or_hold_the_gil(new_procs, journal):
    procs = new_procs({"gpus": 2})
    workers = procs.spawn("workers", Worker)
    pids = procs.pids.get()
    psutil.Process(pids[0]).suspend()
    call = workers.run.call(hold_the_gil, journal)
    journal.wait_for("holding")
    procs.kill().get()
    assert not any(map(is_running, pids))
    with pytest.raises(SupervisionError, match="killed by its owner"):
        call.get()


class SlowToFree(Actor):
    def __init__(self, path):
        self.path = path

    def __del__(self):
        time.sleep(0.3)
        self.path.touch()

    @endpoint
    def ping(self):
        pass


def test_a_proc_that_stops_lets_its_actors_free_their_state(new_procs, tmp_path):
    procs = new_procs({"gpus": 1})
    procs.spawn("slow", SlowToFree, tmp_path / "freed").ping.call().get()
    procs.stop().get()
    assert (tmp_path / "freed").exists()


def loses_its_agent():
    import danaus.actor

    failures = []
    danaus.actor.unhandled_fault_hook = failures.append
    procs = this_host().spawn_procs({"gpus": 2})
    workers = procs.spawn("workers", Worker)
    pids = workers.pid.call().get().values()
    call = workers.run.call(lambda: threading.Event().wait())
    psutil.Process(this_host().agent_pid).kill()
    error = call.exception()
    assert isinstance(error, SupervisionError), error
    assert socket.gethostname() in str(error) and "agent" in str(error), error
    wait_for_exit(pids)
    wait_until(lambda: len(failures) == 2)
    assert this_host().spawn_procs().spawn("again", Worker).rank.call_one().get() == 0
    assert sorted(failure.crashed_ranks for failure in failures) == [[0], [1]]


def test_the_death_of_the_agent_fails_pending_calls_and_names_the_host(tmp_path):
    run_program(loses_its_agent, tmp_path)


def controller(ending):
    def spawn_more():
        nested = this_host().spawn_procs().spawn("nested", Worker)
        child = subprocess.Popen(["sleep", "3600"])
        return [os.getpid(), nested.pid.call_one().get(), child.pid]

    workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
    pids = [pid for some in workers.run.call(spawn_more).get().values() for pid in some]
    call = workers.run.call(lambda: threading.Event().wait())
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Path("pids.new").write_text(" ".join(map(str, [*pids, this_host().agent_pid])))
    os.rename("pids.new", "pids")
    if ending == "exception":
        raise ValueError("the script failed")
    if ending != "return":
        call.get()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("return", 0),
        ("exception", 1),
        ("SIGTERM", -signal.SIGTERM),
        ("SIGKILL", -signal.SIGKILL),
        ("SIGINT", -signal.SIGINT),
    ],
)
def test_nothing_outlives_the_controller(tmp_path, ending, status):
    program = start_program(controller, tmp_path, ending=ending)
    wait_until(lambda: (tmp_path / "pids").exists() or program.poll() is not None)
    if status < 0:
        os.killpg(program.pid, -status)
    program.wait()
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    wait_for_exit(pids, patience=2)
    stderr = finish_program(program, tmp_path, status).stderr
    assert stderr.count("KeyboardInterrupt") == (ending == "SIGINT")
    assert stderr.count("Traceback") == (ending in ("SIGINT", "exception"))


def starts_again():
    old = this_host().spawn_procs().spawn("old", Worker)
    pid = old.pid.call_one().get()
    shutdown_context().get()
    assert not is_running(pid)
    assert this_host().spawn_procs().spawn("new", Worker).rank.call_one().get() == 0


def test_a_client_can_start_again_after_a_shutdown(tmp_path):
    assert run_program(starts_again, tmp_path).stderr == ""


def calls_after_a_shutdown():
    worker = this_host().spawn_procs().spawn("worker", Worker)
    shutdown_context().get()
    print(worker.pid.call_one().exception())


def test_a_call_after_a_shutdown_names_it(tmp_path):
    assert "stopped: shutdown_context()" in run_program(calls_after_a_shutdown, tmp_path).stdout


def test_an_owner_remembers_a_stop_that_the_nodes_have_forgotten(proc):
    first = proc.spawn("first", Worker)
    first.stop("long ago").get()
    for _ in range(1100):
        proc.spawn("later", Worker).stop().get()
    for future in (first.pid.call(), first.pid.call_one(), *first.pid.stream()):
        with pytest.raises(SupervisionError, match="stopped: long ago"):
            future.get()


def forks():
    worker = this_host().spawn_procs().spawn("worker", Worker)
    pid = worker.pid.call_one().get()
    inherited = worker.pid.call_one()
    child = os.fork()
    if child == 0:
        try:
            inherited.get()
        except RuntimeError as error:
            print(error)
        sys.exit(worker.pid.call_one().get() != pid)
    assert os.waitpid(child, 0)[1] == 0
    assert inherited.get() == worker.pid.call_one().get() == pid


def test_a_forked_child_is_a_client_of_its_own_and_its_exit_stops_nothing(tmp_path):
    assert "the process that forked this one" in run_program(forks, tmp_path).stdout
