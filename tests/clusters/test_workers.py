"""Workers that are started by hand, on hosts that share no memory or socket."""

import os
import socket
import sys
import threading
from pathlib import Path

import pytest

import danaus
from by_hand import Workers
from contract.helpers import Gate, Worker, wait_for_exit
from danaus.actor import SupervisionError, attach, attach_to_workers
from network import network_or_skip
from scripted import Cluster, finish
from waiting import PATIENCE, wait_until


@pytest.fixture
def cluster(tmp_path):
    with network_or_skip(3) as network, Workers(tmp_path) as workers:
        yield Cluster(network, workers, tmp_path)


def test_the_rules_of_the_actor_api_hold_for_procs_on_another_host(cluster):
    far = cluster.hosts[0]
    address = cluster.workers.start(f"tcp://{far.address}:0", within=far.command)
    topics = ("calls", "failures", "ordering", "ownership")
    contract = Path(__file__).parents[1] / "python" / "contract"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [f"--basetemp={cluster.folder / 'inner'}"]
    command += [contract / f"test_{topic}.py" for topic in topics]
    env = os.environ | cluster.workers.env | {"CONTRACT_WORKER": address}
    done = cluster.home.run(command, env=env, timeout=None)
    assert done.returncode == 0, done.stdout + done.stderr
    assert far.bytes_received > 100_000


def test_procs_avoid_loopback_when_the_name_of_their_host_means_that(cluster):
    def program(address):
        actor = attach_to_workers(workers=[address]).spawn_procs().spawn("actor", Worker)
        print(actor.run.call_one(os.getenv, "DANAUS_INTERFACE").get())

    far = cluster.hosts[0]
    cluster.workers.start("tcp://127.1:7000@tcp://0.0.0.0:7000", within=far.command)
    assert finish(cluster.start(program, address="tcp://h1:7000")) == f"{far.address}\n"


def test_a_torch_program_runs_across_hosts(cluster):
    def program(addresses):
        from danaus.spmd import setup_torch_elastic_env

        def sum_of_ranks():
            import torch

            torch.distributed.init_process_group("gloo")
            total = torch.tensor(int(os.environ["RANK"]) + 1)
            torch.distributed.all_reduce(total)
            torch.distributed.destroy_process_group()
            return socket.gethostname(), int(total)

        procs = attach_to_workers(workers=addresses).spawn_procs({"gpus": 1})
        setup_torch_elastic_env(procs)
        print(procs.spawn("ranks", Worker).run.call(sum_of_ranks).get().values())

    printed = cluster.start_workers("tcp://0.0.0.0:7000")
    assert printed == [f"tcp://{host.address}:7000" for host in cluster.hosts]
    script = cluster.start(program, addresses=["tcp://h1:7000", "tcp://h2:7000"])
    assert finish(script) == "[('h1', 3), ('h2', 3)]\n"


@pytest.mark.skipif(not os.path.exists("/proc/net/if_inet6"), reason="the kernel has no IPv6")
def test_workers_talk_to_each_other_over_ipv6_on_one_port_each(cluster):
    def program(addresses):
        actors = attach_to_workers(workers=addresses).spawn_procs({"gpus": 2}).spawn("a", Worker)
        first, last = actors.slice(hosts=0, gpus=0), actors.slice(hosts=1, gpus=1)
        assert first.run.call_one(lambda: last.run.call_one(len, bytes(8 << 20)).get()).get()
        print(last.run.call_one(os.getenv, "DANAUS_INTERFACE").get(), flush=True)
        input()

    first, last = cluster.hosts
    script = cluster.start(program, addresses=cluster.start_workers("tcp://[{host.address6}]:7000"))
    assert script.stdout.readline().strip() == last.address6
    assert min(first.bytes_sent, last.bytes_received) > 8 << 20 > cluster.home.bytes_received
    assert [len(host.listening()) for host in cluster.hosts] == [1, 1]
    finish(script)


def test_both_ends_give_up_on_silence_and_the_worker_serves_again(cluster):
    def program(addresses):
        faults = []
        danaus.actor.unhandled_fault_hook = faults.append
        danaus.configure(mesh_orphan_timeout=f"{PATIENCE}s")
        kept = attach_to_workers(workers=addresses[:1]).spawn_procs().spawn("kept", Worker)
        kept.pid.call_one().get()

        # On a loaded machine, the host may be taken for silent too early.
        for doublings in range(10):
            danaus.configure(mesh_orphan_timeout=f"{1 << doublings}s")
            hosts = attach_to_workers(workers=addresses[1:])
            procs = hosts.spawn_procs()
            if not procs.initialized.exception():
                break
        call = procs.spawn("cut off", Worker).run.call_one(lambda: threading.Event().wait())
        pids = procs.pids.get()
        Gate("ready").open()
        place = addresses[1].removeprefix("tcp://")
        assert isinstance(call.exception(), SupervisionError) and place in str(call.exception())
        assert place in hosts.lost.get() and place in wait_until(lambda: faults)[0].cause
        procs.kill().get()
        wait_for_exit(filter(None, pids))
        assert kept.rank.call_one().get() == 0
        print("lost", flush=True)
        input()
        danaus.configure(mesh_orphan_timeout=f"{PATIENCE}s")
        again = attach_to_workers(workers=addresses[1:]).spawn_procs().spawn("again", Worker)
        print(again.run.call_one(socket.gethostname).get())

    script = cluster.start(program, addresses=cluster.start_workers("tcp://0.0.0.0:0"))
    wait_until(lambda: (cluster.folder / "ready").exists() or script.poll() is not None)
    cluster.network.silence(cluster.hosts[1])
    assert script.stdout.readline() == "lost\n"
    cluster.network.heal()
    assert finish(script) == "h2\n"


def test_attach_reaches_a_worker_that_the_script_cannot_dial(cluster):
    def program(addresses):
        danaus.actor.unhandled_fault_hook = lambda failure: None
        attach(addresses[0])
        hosts = attach_to_workers(workers=addresses)
        actors = hosts.spawn_procs().spawn("actors", Worker)
        print(actors.run.call(socket.gethostname).get().values(), flush=True)
        assert addresses[1] in hosts.slice(hosts=1).lost.get()

    cluster.network.partition([cluster.home], cluster.hosts[1:])
    addresses = cluster.start_workers("tcp://0.0.0.0:0")
    script = cluster.start(program, addresses=addresses)
    assert script.stdout.readline() == "['h1', 'h2']\n"
    relay = cluster.workers.processes[addresses[0]]
    relay.kill()
    finish(script)
