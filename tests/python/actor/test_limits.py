"""The limits on what is stuck or frozen. Each test shortens one, which the healthy must outlast."""

import asyncio
import atexit
import ctypes
import os
import signal
import socket
import sys
import threading
import time

import pytest

import danaus
from contract.helpers import Worker, is_running, wait_for_exit
from contract.programs import finish_program, start_program
from danaus.actor import (
    Actor,
    ActorError,
    BootstrapCommand,
    SupervisionError,
    attach_to_workers,
    concurrent_endpoint,
    endpoint,
    this_host,
)
from danaus.errors import PeerError
from waiting import PATIENCE, wait_until

STUCK = "import threading\nthreading.Event().wait()"
# For ten times the limit. It only ever waits for a subprocess, which does not sleep.
BUSY = (
    "import subprocess, sys\n"
    "spin = 'import time\\nend = time.monotonic() + 1\\nwhile time.monotonic() < end: pass'\n"
    "subprocess.run([sys.executable, '-S', '-c', spin], check=True)"
)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        name = f"module_{os.urandom(4).hex()}"
        (tmp_path / f"{name}.py").write_text(source)
        return name

    return write


class Imports:
    """Imports a module as it is unpickled."""

    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return eval, (f"__import__({self.name!r}) and int",)

    def __call__(self):
        """It arrives as `int`."""


class Holder(Worker):
    def __init__(self, argument, sleep=0):
        time.sleep(sleep)


def test_a_stuck_preload_fails_its_procs_and_a_slow_one_does_not(new_procs, module, faults):
    with danaus.configured(mesh_proc_spawn_max_idle="100ms"):
        stuck = new_procs({"gpus": 2}, preload=[module(STUCK)])
        slow = new_procs(preload=[module(BUSY)])
    for fault in faults.take(2):
        assert "made no progress for 0.1 s" in fault.cause
    assert stuck.pids.get() == [0, 0]
    assert slow.initialized.get()


def test_a_command_that_never_becomes_a_proc_is_killed(new_procs, faults):
    with danaus.configured(mesh_proc_spawn_max_idle="100ms"):
        procs = new_procs(bootstrap_command=BootstrapCommand("sleep", args=["1000"]))
    assert "its start made no progress for 0.1 s" in faults.take()[0].cause
    assert not is_running(procs.pids.get()[0])


def test_a_proc_that_was_not_forked_may_be_idle_once_it_is_up(new_procs, tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\n{sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    with danaus.configured(mesh_proc_spawn_max_idle="100ms"):
        procs = this_host().with_python_executable(wrapper).spawn_procs()
    procs.spawn("worker", Worker).run.call_one(time.sleep, 0.5).get()
    procs.stop().get()


def test_loading_a_bootstrap_is_bounded_and_running_it_is_not(new_procs, module):
    with danaus.configured(mesh_proc_spawn_max_idle="100ms"):
        stuck = new_procs(bootstrap=Imports(module(STUCK)))
        waiting = new_procs(bootstrap=lambda: time.sleep(0.5))
    with pytest.raises(ActorError, match=r"mesh_proc_spawn_max_idle \(0.1 s\)"):
        stuck.initialized.get()
    assert waiting.initialized.get()


def test_loading_an_actor_is_bounded_and_its_init_is_not(new_procs, module, faults):
    with danaus.configured(actor_spawn_max_idle="100ms"):
        procs = new_procs({"at": 3})
    name = module(STUCK)
    stuck = procs.slice(at=0).spawn("stuck", Holder, Imports(name))
    slow = procs.slice(at=1).spawn("slow", Holder, Imports(module(BUSY)))
    waiting = procs.slice(at=2).spawn("waiting", Holder, None, sleep=0.5)
    with pytest.raises(SupervisionError, match=r"actor_spawn_max_idle \(0.1 s\)"):
        stuck.pid.call_one().get()
    assert f'{name}.py", line 2' in faults.take()[0].traceback
    assert slow.pid.call_one().get() != waiting.pid.call_one().get()


def test_a_frozen_proc_is_lost_and_one_that_holds_the_gil_is_not(new_procs, faults):
    with danaus.configured(get_proc_state_max_idle="100ms"):
        workers = new_procs({"at": 2}).spawn("workers", Worker)
    pids = workers.pid.call().get().values()
    holding = workers.slice(at=1).run.call_one(lambda: ctypes.PyDLL(None).usleep(500_000))
    os.kill(pids[0], signal.SIGSTOP)
    with pytest.raises(SupervisionError, match=r"it was frozen for 0\.1 s"):
        workers.slice(at=0).pid.call_one().get()
    assert faults.take()[0].crashed_ranks == [0]
    holding.get()
    assert workers.slice(at=1).pid.call_one().get() == pids[1]


def test_the_procs_of_a_frozen_script_end_and_it_is_told_why(tmp_path):
    def program():
        danaus.actor.unhandled_fault_hook = lambda failure: None
        danaus.configure(supervision_watchdog_timeout="100ms")
        worker = this_host().spawn_procs().spawn("worker", Worker)
        worker.run.call_one(time.sleep, 0.5).get()
        print(worker.pid.call_one().get(), flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        print(worker.pid.call_one().exception())

    script = start_program(program, tmp_path)
    try:
        wait_until(lambda: (tmp_path / "stdout").read_text().endswith("\n"), "the pid")
        wait_for_exit([int((tmp_path / "stdout").read_text())])
    finally:
        script.send_signal(signal.SIGCONT)
    assert f"its owner (pid {script.pid}) was frozen" in finish_program(script, tmp_path).stdout


def test_a_worker_that_accepts_and_never_answers_is_given_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind("mute")
        mute.listen()
        with danaus.configured(host_spawn_ready_timeout="100ms"):
            hosts = attach_to_workers(workers=["ipc://mute"])
        with pytest.raises(PeerError, match=r"ipc://mute .* host_spawn_ready_timeout \(0.1 s\)"):
            hosts.initialized.get()


@pytest.mark.parametrize("stopped", ["actors", "procs"])
def test_a_stop_that_abandons_an_actor_says_so(new_procs, journal, stopped):
    with danaus.configured(stop_actor_timeout="100ms"):
        procs = new_procs()
    actors = procs.spawn("busy", Worker)
    actors.run.broadcast(lambda: (journal.write("busy"), threading.Event().wait()))
    journal.wait_for("busy")
    with pytest.raises(SupervisionError, match=r"busy.*the stop timed out.* it was in run"):
        (actors if stopped == "actors" else procs).stop().get()
    procs.kill().get()


def test_a_stop_that_has_to_kill_says_so():
    procs = this_host().spawn_procs()
    worker = procs.spawn("worker", Worker)
    worker.run.call_one(lambda: atexit.register(time.sleep, 10 * PATIENCE) and None).get()
    with (
        danaus.configured(stop_actor_timeout="50ms", process_exit_timeout="50ms"),
        pytest.raises(SupervisionError, match="did not exit in time"),
    ):
        procs.stop().get()


class Canceller(Actor):
    def __init__(self):
        self.chore = asyncio.create_task(asyncio.Event().wait())

    @endpoint
    async def cancel_others(self):
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        return self.chore.cancelled()

    @endpoint
    async def cancel_all_soon(self):
        def cancel():
            for task in asyncio.all_tasks():
                task.cancel()

        asyncio.get_running_loop().call_soon(cancel)

    @concurrent_endpoint
    async def wait(self):
        await asyncio.Event().wait()

    @endpoint
    async def echo(self, value):
        return value


def test_an_actor_outlives_the_cancelling_of_all_its_tasks(new_procs):
    actor = new_procs().spawn("canceller", Canceller)
    assert actor.cancel_others.call_one().get()
    calls = [(actor.cancel_all_soon.call_one(), actor.echo.call_one(n))[1] for n in range(50)]
    assert [call.get() for call in calls] == list(range(50))


def test_a_cancelled_endpoint_is_the_one_blamed(new_procs, faults):
    actor = new_procs().spawn("canceller", Canceller)
    waiting = actor.wait.call_one()
    actor.echo.call_one(0).get()
    actor.cancel_all_soon.broadcast()
    assert isinstance(waiting.exception(), SupervisionError)
    assert faults.take()[0].cause == "wait raised CancelledError"
