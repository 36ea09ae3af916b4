"""Workers on this machine, reached over Unix sockets."""

import os
import socket
import subprocess
import sys

import pytest

import danaus
from contract.helpers import Worker, is_running, wait_for_exit
from contract.programs import run_program
from danaus.actor import (
    SupervisionError,
    attach_to_workers,
    hosts_from_config,
    start_worker_loop_forever,
    this_host,
)
from danaus.errors import PeerError
from waiting import PATIENCE, wait_until

TRUST = "trust_all_connections"


@pytest.fixture
def address(tmp_path, monkeypatch):
    """Relative, since the path of a socket must be short."""
    monkeypatch.chdir(tmp_path)
    return f"ipc://{os.urandom(4).hex()}"


@pytest.fixture
def start_worker():
    started = []

    def start(address):
        source = (
            "from danaus.actor import run_worker_loop_forever\n"
            f"run_worker_loop_forever(ca={TRUST!r}, address={address!r})"
        )
        env = {**os.environ, "WORKER": address}
        started.append(subprocess.Popen([sys.executable, "-c", source], env=env))
        return started[-1]

    yield start
    for worker in started:
        worker.kill()
        worker.wait()


def test_procs_can_be_spawned_before_their_worker_starts(address, start_worker):
    hosts = attach_to_workers(ca=TRUST, workers=[address])
    workers = hosts.spawn_procs({"gpus": 2}).spawn("workers", Worker)
    call = workers.run.call(lambda: (os.environ["WORKER"], os.getpid()))
    worker = start_worker(address)
    assert hosts.initialized.get() is True
    names, pids = zip(*call.get().values(), strict=True)
    assert names == (address, address)
    hosts.shutdown().get()
    assert not any(map(is_running, pids))
    assert worker.wait(PATIENCE) == 0
    assert not os.path.exists(address.removeprefix("ipc://"))
    with pytest.raises(RuntimeError, match="shut down"):
        hosts.spawn_procs()


def test_stop_leaves_the_worker_and_other_attachments(address, start_worker):
    start_worker(address)
    first, second = (attach_to_workers(ca=TRUST, workers=[address]) for _ in range(2))
    ended, kept = (hosts.spawn_procs().spawn("worker", Worker) for hosts in (first, second))
    pid = ended.pid.call_one().get()
    first.stop().get()
    assert not is_running(pid)
    assert kept.rank.call_one().get() == 0
    second.shutdown().get()


def test_a_worker_in_this_process_ends_without_ending_it():
    served = start_worker_loop_forever(ca=TRUST, address="inproc://1")
    hosts = attach_to_workers(ca=TRUST, workers=["inproc://1"])
    assert hosts.spawn_procs().spawn("worker", Worker).rank.call_one().get() == 0
    hosts.shutdown().get()
    assert served.get() is None


def vanishes(address):
    hosts = attach_to_workers(ca="trust_all_connections", workers=[address])
    print(hosts.spawn_procs().spawn("worker", Worker).pid.call_one().get(), flush=True)
    os._exit(0)


def test_a_vanished_clients_procs_end_and_the_worker_serves_the_next(
    tmp_path, address, start_worker
):
    start_worker(address)
    for _ in range(2):
        wait_for_exit([int(run_program(vanishes, tmp_path, address=address).stdout)])


def test_a_killed_worker_is_named_and_can_be_replaced(address, start_worker, faults):
    worker = start_worker(address)
    actor = attach_to_workers(ca=TRUST, workers=[address]).spawn_procs().spawn("worker", Worker)
    pid = actor.pid.call_one().get()
    worker.kill()
    worker.wait()
    assert address in faults.take()[0].report()
    with pytest.raises(SupervisionError, match=address):
        actor.pid.call_one().get()
    wait_for_exit([pid])
    start_worker(address)
    hosts = attach_to_workers(ca=TRUST, workers=[address])
    assert hosts.spawn_procs().initialized.get()
    hosts.shutdown().get()


def test_an_unreachable_worker_is_named_with_what_was_tried(address):
    with danaus.configured(mesh_attach_config_timeout="100ms"):
        error = attach_to_workers(ca=TRUST, workers=[address]).initialized.exception()
    assert isinstance(error, PeerError)
    assert address in str(error) and "0.1 s" in str(error)


def test_a_worker_outlasts_a_stranger_that_talks_nonsense(address, start_worker):
    start_worker(address)
    hosts = attach_to_workers(ca=TRUST, workers=[address])
    hosts.initialized.get()
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(address.removeprefix("ipc://"))
        stranger.sendall(b"GET / HTTP/1.1\r\n")
        while stranger.recv(100):
            pass
    assert hosts.spawn_procs().initialized.get()
    hosts.shutdown().get()


def test_hosts_from_config_gives_two_hosts_that_their_actors_know():
    hosts = hosts_from_config("local")
    workers = hosts.spawn_procs({"gpus": 2}).spawn("workers", Worker)
    assert workers.sizes == {"hosts": 2, "gpus": 2}
    for point, host in workers.run.call(this_host).get():
        assert host == hosts.slice(hosts=point["hosts"]) != hosts.slice(hosts=1 - point["hosts"])
    nested = workers.run.call(lambda: this_host().spawn_procs().pids.get()[0]).get().values()
    hosts.shutdown().get()
    wait_until(lambda: not any(map(is_running, nested)))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ca": "a certificate", "workers": ["ipc://x"]}, NotImplementedError),
        ({"ca": TRUST, "workers": ["tcp://*:1"]}, NotImplementedError),
        ({"ca": TRUST, "workers": ["nonsense"]}, ValueError),
        ({"ca": TRUST, "workers": []}, ValueError),
    ],
)
def test_bad_attachments_are_refused(options, error):
    with pytest.raises(error):
        attach_to_workers(**options)
