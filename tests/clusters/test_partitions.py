"""The Lighthouse and the collectives across network namespaces, while the network fails."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from network import network_or_skip
from waiting import PATIENCE, wait_until

LIGHTHOUSE = """
import sys
from danaus._quorum import Lighthouse

lighthouse = Lighthouse(
    sys.argv[1], replicas=4, join_timeout=None, heartbeat_timeout=None, hang_timeout=1e6
)
sys.stdin.read()
"""

PAIR = """
import sys, time
from danaus._collective import Group

group = Group()
print(group.address, flush=True)
group.configure(1, input().split())
group.barrier().wait()
message = bytearray(64 << 20)
if group.rank:
    time.sleep(3)
(group.recv if group.rank else group.send)(message, 1 - group.rank).wait()
group.barrier().wait()
"""


@pytest.fixture
def env(tmp_path):
    return os.environ | {"DANAUS_KEY_FILE": str(tmp_path / "key"), "DANAUS_LINK_TIMEOUT": "1"}


class Run:
    """Four replicas, each on a host, and a Lighthouse on a fifth that waits for ever for any."""

    def __init__(self, network, folder, env):
        self.network = network
        *self.hosts, self.center = network.hosts
        address = f"{self.center.address}:7000"
        self.center.start(
            [sys.executable, "-c", LIGHTHOUSE, address], env=env, stdin=subprocess.PIPE
        )
        self._logs = [folder / host.name for host in self.hosts]
        script = Path(__file__).with_name("partitioned_member.py")
        for replica, host in enumerate(self.hosts):
            with self._logs[replica].open("w") as log:
                host.start([sys.executable, script, address, str(replica)], env=env, stdout=log)

    def lines(self, replica):
        return [json.loads(line) for line in self._logs[replica].read_text().split("\n")[:-1]]

    def commits(self):
        """The replicas that each step summed, which must be the same on all that applied it."""
        sums = {}
        for replica in range(4):
            for line in self.lines(replica):
                if "step" in line:
                    assert sums.setdefault(line["step"], line["sum"]) == line["sum"]
        return [
            {r for r in range(4) if int(total) >> r & 1} for _, (total,) in sorted(sums.items())
        ]

    def await_commit(self, replicas):
        # A step may have been decided, but not yet written down.
        start = len(self.commits()) + 2
        wait_until(lambda: replicas in self.commits()[start:], f"a commit by {replicas}")

    def assert_evicted(self, replica):
        assert "evicted: unreachable" in wait_until(lambda: self.lines(replica)[-1].get("end"))


@pytest.fixture
def run(tmp_path, env):
    with network_or_skip(5) as network:
        started = Run(network, tmp_path, env)
        started.await_commit({0, 1, 2, 3})
        yield started


def test_the_replicas_that_reach_each_other_go_on(run):
    first, *others = run.hosts
    assert all(host.bytes_sent > 500_000 for host in run.hosts)
    run.network.partition(others, [first], one_way=True)
    run.await_commit({1, 2, 3})
    run.assert_evicted(0)


def test_one_half_of_an_even_split_goes_on(run):
    run.network.partition(run.hosts[:2], run.hosts[2:])
    run.await_commit({0, 1})
    run.assert_evicted(2)
    run.assert_evicted(3)


def test_reset_connections_to_the_lighthouse_evict_nobody(run):
    def is_connected(host):
        return host.run(["ss", "-Htn", "state", "established", "dport", "7000"]).stdout

    assert all(map(is_connected, run.hosts))
    run.network.reset_connections(run.center)
    wait_until(lambda: not any(map(is_connected, run.hosts)))
    run.network.heal()
    run.await_commit({0, 1, 2, 3})


def test_a_member_that_is_slow_to_read_is_not_taken_for_a_silent_network(env):
    with network_or_skip(2) as network:
        env |= {"DANAUS_INTERFACE": "eth0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        pair = [
            host.start([sys.executable, "-c", PAIR], env=env, **pipes) for host in network.hosts
        ]
        addresses = " ".join(process.stdout.readline().strip() for process in pair)
        for process in pair:
            print(addresses, file=process.stdin, flush=True)
        assert [process.wait(PATIENCE) for process in pair] == [0, 0]
