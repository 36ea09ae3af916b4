"""Attaching to workers, here over Unix sockets."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import danaus.actor
from contract.helpers import Worker, is_running, wait_for_exit
from contract.marks import danaus_only
from contract.programs import run_program
from danaus.actor import attach, attach_to_workers, run_worker_loop_forever, this_host
from danaus.config import configure, configured, get_global_config
from waiting import PATIENCE

TRUST = "trust_all_connections"


class Workers:
    def __init__(self, folder):
        self.addresses = [f"ipc://{folder}/{index}" for index in range(2)]
        self.processes = []

    def start(self):
        for index, address in enumerate(self.addresses):
            script = (
                "import contract.subject; from danaus.actor import run_worker_loop_forever; "
                f"run_worker_loop_forever(ca={TRUST!r}, address={address!r})"
            )
            env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "WORKER": str(index)}
            self.processes.append(subprocess.Popen([sys.executable, "-c", script], env=env))

    def attach(self):
        return attach_to_workers(ca=TRUST, workers=self.addresses)


@pytest.fixture
def workers():
    # A socket's path must be shorter than those of tmp_path may be.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        workers = Workers(folder)
        yield workers
        for process in workers.processes:
            process.kill()
            process.wait()


def test_attaching_before_the_workers_start_and_shutting_them_down(workers):
    with configured(tail_log_lines=7):
        hosts = workers.attach()
        actors = hosts.spawn_procs({"gpus": 1}).spawn("actors", Worker)
        workers.start()
        assert hosts.initialized.get() is True
        pids = actors.pid.call().get()
    assert pids.sizes == {"hosts": 2, "gpus": 1}

    def describe():
        return os.environ["WORKER"], get_global_config()["tail_log_lines"], this_host()

    expected = [(str(index), 7, hosts.slice(hosts=index)) for index in range(2)]
    assert actors.run.call(describe).get().values() == expected

    with pytest.raises(RuntimeError):
        hosts.slice(hosts=0).shutdown().get()
    hosts.shutdown().get()
    assert [process.wait(PATIENCE) for process in workers.processes] == [0, 0]
    wait_for_exit(pids.values())
    with pytest.raises(RuntimeError):
        hosts.spawn_procs()
    with pytest.raises(RuntimeError):
        hosts.shutdown().get()


def test_stop_ends_one_attachments_procs_and_leaves_the_workers(workers):
    workers.start()
    first, second = workers.attach(), workers.attach()
    stopped, kept = (hosts.spawn_procs().spawn("actors", Worker) for hosts in (first, second))
    pids = stopped.pid.call().get().values()
    kept.pid.call().get()
    first.stop().get()
    assert not any(map(is_running, pids))

    async def use_and_shut_down():
        async with second:
            return (await kept.rank.call()).values()

    assert asyncio.run(use_and_shut_down()) == [0, 1]
    assert [process.wait(PATIENCE) for process in workers.processes] == [0, 0]


@danaus_only("leaves them running")
def test_a_worker_outlives_a_killed_client_but_its_procs_do_not(workers, tmp_path):
    def program(address):
        hosts = attach_to_workers(ca="trust_all_connections", workers=[address])
        print(hosts.spawn_procs().spawn("actor", Worker).pid.call_one().get(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    workers.start()
    result = run_program(program, tmp_path, -signal.SIGKILL, address=workers.addresses[0])
    wait_for_exit([int(result.stdout)])
    hosts = workers.attach()
    assert hosts.spawn_procs().spawn("actors", Worker).rank.call().get().values() == [0, 1]
    hosts.shutdown().get()


def test_an_unreachable_worker_is_named(workers, tmp_path):
    def program(address):
        danaus.actor.unhandled_fault_hook = lambda failure: None
        configure(mesh_attach_config_timeout="200ms")
        print(
            attach_to_workers(ca="trust_all_connections", workers=[address]).initialized.exception()
        )

    address = workers.addresses[0]
    assert address.removeprefix("ipc://") in run_program(program, tmp_path, address=address).stdout


@pytest.mark.parametrize(
    "trust", [{"ca": b"a certificate"}, {"ca": TRUST, "private_key": b"a key"}]
)
def test_certificates_are_not_implemented(workers, trust):
    with pytest.raises(NotImplementedError):
        attach_to_workers(workers=workers.addresses, **trust)
    with pytest.raises(NotImplementedError):
        run_worker_loop_forever(address=workers.addresses[0], **trust)


def test_attach_comes_before_any_other_use(workers, proc):
    with pytest.raises(RuntimeError):
        attach(workers.addresses[0])


@danaus_only("does not export it")
def test_hosts_from_config_starts_two_workers():
    hosts = danaus.actor.hosts_from_config("placeholder")
    pids = hosts.spawn_procs().spawn("actors", Worker).pid.call().get()
    assert pids.sizes == {"hosts": 2}
    hosts.shutdown().get()
    wait_for_exit(pids.values())


@danaus_only("offers it")
def test_sync_workspace_says_that_it_is_not_offered():
    with pytest.raises(NotImplementedError, match="sync_workspace"):
        asyncio.run(this_host().sync_workspace(None))
