"""Training across network namespaces, through faults of the network."""

import pytest

from by_hand import Workers
from network import network_or_skip
from running import ENDLESS, QUICK, Run, clean_digest

pytestmark = pytest.mark.timeout(1200)

EXACT = ("--exact", "--microbatches", 4, *QUICK)
ALL = [0, 1, 2, 3]
GRADIENT_BYTES = 3_400_000


def commit_by(run, fits):
    """Waits for a commit, made after the present ones, whose contributors fit."""
    known = len(run.of("commit"))
    return run.until(
        lambda: [c for c in run.of("commit")[known:] if fits(set(c["replicas"]))], "a commit"
    )[0]


def test_no_fault_of_the_network_changes_a_bit(tmp_path):
    with network_or_skip(5) as network, Workers(tmp_path) as workers:
        *hosts, head = network.hosts
        addresses = [workers.start(f"tcp://{host.name}:0", within=host.command) for host in hosts]
        # A slow machine may look silent too, and lose every holder. A checkpoint makes up for it.
        timeouts = ("--hang-timeout", "4s", "--host-timeout", "8s", "--checkpoint-every", 5)
        flags = ("--hosts", ",".join(addresses), *EXACT, *ENDLESS, *timeouts)
        with Run(tmp_path / "run", *flags, env=workers.env, within=head.command) as run:

            def recover():
                network.heal()
                run.wait_for_commit(ALL)

            before, first = hosts[0].bytes_sent, run.wait_for_commit(ALL)
            run.wait_for("commit", step=first["step"] + 5)
            assert hosts[0].bytes_sent - before > 5 * GRADIENT_BYTES
            run.wait_for("checkpoint")

            # All still reach the Lighthouse, which has to choose a side.
            network.partition(hosts[:2], hosts[2:])
            commit_by(run, lambda replicas: replicas <= {0, 1} or replicas <= {2, 3})
            recover()

            network.partition(hosts[:1], hosts[1:])
            commit_by(run, lambda replicas: 0 not in replicas)
            recover()

            network.partition(hosts[3:], hosts[:3], one_way=True)
            commit_by(run, lambda replicas: 3 not in replicas)
            recover()

            # Two go on hearing each other, and nobody else.
            network.partition(hosts[:2], [*hosts[2:], head])
            commit_by(run, lambda replicas: replicas <= {2, 3})
            recover()

            losses = len(run.of("host_lost", address=addresses[1]))
            network.silence(hosts[1])
            run.until(lambda: run.of("host_lost", address=addresses[1])[losses:], "its loss")
            run.wait_for_commit([0, 2, 3])
            recover()

            network.lose(0.01)
            hosts[2].delay(0.01)
            shaken = run.wait_for_commit(ALL)
            run.wait_for("commit", step=shaken["step"] + 3)
            hosts[2].delay(0)
            recover()

            run.interrupt()
            run.finish(130)
    assert {heal["transport"] for heal in run.of("heal")} == {"tcp"}
    run.check_committed_once()
    assert run.digest == clean_digest(tmp_path, run.summary["steps"], *EXACT)


def test_one_setting_chooses_among_a_hosts_addresses(tmp_path):
    """The workers are named by IPv4, and only IPv6 gets from one to the other."""
    with network_or_skip(3) as network, Workers(tmp_path) as workers:
        *hosts, head = network.hosts
        if head.run(["ip", "-6", "route", "get", hosts[0].address6]).returncode:
            pytest.skip("this kernel has no IPv6")
        for host, other in zip(hosts, reversed(hosts), strict=True):
            host.run(["ip", "route", "add", "blackhole", other.address], check=True)
        addresses = [
            workers.start(f"tcp://{h.address}:0", {"DANAUS_INTERFACE": h.address6}, h.command)
            for h in hosts
        ]
        flags = ("--hosts", ",".join(addresses), "--replicas", 2, *QUICK, *ENDLESS)
        faults = ("--fault", "kill", "--fault-every", "50ms", "--max-faults", 1)
        with Run(tmp_path / "run", *flags, *faults, env=workers.env, within=head.command) as run:
            killed = run.wait_for("fault_injected")["t"]
            heal = run.until(lambda: [h for h in run.of("heal") if h["t"] > killed], "a heal")[0]
            run.wait_for_commit([0, 1])
            run.interrupt()
            run.finish(130)
    assert heal["transport"] == "tcp"
    assert heal["bytes"] > GRADIENT_BYTES
    assert heal["seconds"] > 0
