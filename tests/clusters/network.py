"""Hosts as network namespaces on a bridge, inside an outer namespace that has no way out.

    with Network(3) as network:
        a, b, c = network.hosts
        a.start(["danaus", "worker", "--listen", f"tcp://{a.address}:7000"])
        network.partition([a], [b, c])

The hosts share the kernel, the process ids and the files, so a test of a TCP path should check the
byte counters. The caller stays outside, and reaches a host only through the commands it starts.
"""

from __future__ import annotations

import functools
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

_HERE = Path(__file__).parent
_NEED = _HERE.parents[1] / "scripts" / "need"
_TOOLS_ENV = os.environ | {"PATH": f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"}
_IS_ROOT = os.geteuid() == 0
# Keeps its namespaces alive until its input closes.
_HOLD = ["sh", "-c", "echo; read _"]

Command = Sequence[str | os.PathLike[str]]


class Unavailable(RuntimeError):
    """This machine cannot host the network."""


class _Namespaces:
    def __init__(self, unshare: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen([*unshare, *_HOLD], stdin=pipe, stdout=pipe, stderr=pipe)
        assert self._holder.stdout is not None
        if not self._holder.stdout.readline():
            raise Unavailable(self._holder.communicate()[1].decode().strip())
        self.pid = self._holder.pid
        self._net = os.readlink(f"/proc/{self.pid}/ns/net")

    def command(self, command: Command, cwd: str | os.PathLike[str] | None = None) -> list[str]:
        """The command line that runs `command` here, as the same process."""
        user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        enter = ["nsenter", f"--target={self.pid}", *user, "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={os.path.abspath(cwd or '.')}", *map(os.fspath, command)]

    def pids(self) -> list[int]:
        """The live processes that were started here, and their descendants."""
        found = []
        for entry in os.listdir("/proc"):
            with suppress(OSError):
                if entry.isdigit() and os.readlink(f"/proc/{entry}/ns/net") == self._net:
                    found.append(int(entry))
        return [pid for pid in found if pid != self.pid]

    def signal(self, number: int) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self) -> None:
        """Ends every process here. They are frozen first, so none reports another's death."""
        while self.pids():
            self.signal(signal.SIGSTOP)
            self.signal(signal.SIGKILL)
            time.sleep(0.01)

    def _configure(self, script: str) -> str:
        command = self.command(["sh", "-ec", script])
        done = subprocess.run(command, capture_output=True, text=True, env=_TOOLS_ENV)
        if done.returncode:
            raise Unavailable(f"{done.stderr.strip()} (in: {' '.join(script.split())})")
        return done.stdout

    def _close(self) -> None:
        self.kill()
        self._holder.communicate()


class Host(_Namespaces):
    """Has `lo` and `eth0`, and a name that every host resolves to its IPv4 address."""

    def __init__(self, switch: _Namespaces, index: int) -> None:
        super().__init__(switch.command(["unshare", "--net", "--uts"]))
        self.name = f"h{index}"
        self.address = _address(index)
        self.address6 = f"fd77::{index + 1:x}"
        self._mac = f"02:77:00:00:00:{index + 1:02x}"
        self._switch = switch
        self._started: list[subprocess.Popen[Any]] = []
        self._delay_line: subprocess.Popen[bytes] | None = None

    def _plug_in(self) -> None:
        self._switch._configure(f"""
            ip link add {self.name} type veth peer name eth0 address {self._mac} netns {self.pid}
            ip link set {self.name} master br0 up
            bridge fdb replace {self._mac} dev {self.name} master static""")
        self._configure(f"""
            hostname {self.name}
            ip link set lo up
            ip address add {self.address}/24 dev eth0
            [ ! -e /proc/net/if_inet6 ] || ip address add {self.address6}/64 dev eth0 nodad
            ip link set eth0 up""")

    def start(self, command: Command, **options: Any) -> subprocess.Popen[Any]:
        """As `subprocess.Popen`. What is left of it is killed when the network closes."""
        self._started.append(subprocess.Popen(self.command(command, options.get("cwd")), **options))
        return self._started[-1]

    def run(self, command: Command, **options: Any) -> subprocess.CompletedProcess[Any]:
        """As `subprocess.run`, by default with captured text and a limit of 240 s."""
        options = {"capture_output": True, "text": True, "timeout": 240} | options
        return subprocess.run(self.command(command, options.get("cwd")), **options)

    def _counter(self, column: int) -> int:
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counters = dict(line.strip().split(":") for line in lines[2:])
        return int(counters["eth0"].split()[column])

    @property
    def bytes_received(self) -> int:
        return self._counter(0)

    @property
    def bytes_sent(self) -> int:
        return self._counter(8)

    def listening(self) -> list[str]:
        """The TCP addresses that are listened on, as `HOST:PORT`."""
        return [line.split()[3] for line in self._configure("ss -Hltn").splitlines()]

    def limit(self, bits_per_second: int) -> None:
        """Limits each direction of the host's link."""
        # A bucket of 4 ms bridges late timers, and a queue of 50 ms keeps TCP from losing packets.
        burst = max(bits_per_second // 8 // 250, 1 << 17)
        shape = f"root tbf rate {bits_per_second}bit burst {burst} latency 50ms"
        self._configure(f"tc qdisc replace dev eth0 {shape}")
        self._switch._configure(f"tc qdisc replace dev {self.name} {shape}")

    def delay(self, seconds: float) -> None:
        """Delays all that the host sends; 0 ends that. It passes through a Python process."""
        tap = f"{self.name}tap"
        if self._delay_line:
            self._switch._configure(f"tc qdisc del dev {self.name} ingress")
            self._delay_line.kill()
            self._delay_line.communicate()
            self._delay_line = None
        if not seconds:
            return
        command = self._switch.command([sys.executable, _HERE / "delay_line.py", tap, str(seconds)])
        line = self._delay_line = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert line.stdout is not None
        if not line.stdout.readline():
            raise Unavailable("a tap device cannot be made")
        self._switch._configure(f"""
            ip link set {tap} txqueuelen 10000 master br0 up
            bridge link set dev {tap} learning off flood off mcast_flood off
            tc qdisc add dev {self.name} ingress
            tc filter add dev {self.name} ingress u32 match u32 0 0 \
                action mirred egress redirect dev {tap}""")

    def _close(self) -> None:
        self.delay(0)
        super()._close()
        for process in self._started:
            process.wait()
            for stream in (process.stdin, process.stdout, process.stderr):
                with suppress(OSError):
                    if stream:
                        stream.close()


def _address(index: int) -> str:
    return f"10.77.0.{index + 1}"


class Network:
    """Up to 250 hosts. Faults drop packets without a word, and add up until `heal`."""

    def __init__(self, hosts: int) -> None:
        _install()
        self._resetting: set[Host] = set()
        with ExitStack() as stack:
            names = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="danaus-hosts-"))
            names.write("127.0.0.1 localhost\n::1 ip6-localhost\n")
            names.writelines(f"{_address(index)} h{index}\n" for index in range(hosts))
            names.flush()
            user = [] if _IS_ROOT else ["--map-root-user"]
            self._switch = _Namespaces(["unshare", *user, "--net", "--uts", "--mount"])
            stack.callback(self._switch._close)
            self._switch._configure(f"""
                mount --bind {shlex.quote(names.name)} /etc/hosts
                ip link add br0 type bridge mcast_snooping 0
                ip link set br0 up
                nft add table bridge faults
                nft add chain bridge faults drops '{{ type filter hook forward priority 0; }}'""")
            self.hosts: list[Host] = []
            for index in range(hosts):
                self.hosts.append(Host(self._switch, index))
                stack.callback(self.hosts[-1]._close)
                self.hosts[-1]._plug_in()
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _drop(self, *conditions: str) -> None:
        rules = "; ".join(f"add rule bridge faults drops {each} drop" for each in conditions)
        self._switch._configure(f"nft '{rules}'")

    def partition(self, a: Sequence[Host], b: Sequence[Host], *, one_way: bool = False) -> None:
        """Nothing gets from `a` to `b`, nor back unless it is `one_way`."""
        directions = [(a, b)] if one_way else [(a, b), (b, a)]
        self._drop(
            *(
                f"ether saddr {{ {', '.join(host._mac for host in senders)} }} "
                f"oifname {{ {', '.join(host.name for host in receivers)} }}"
                for senders, receivers in directions
            )
        )

    def silence(self, host: Host) -> None:
        """Its processes run on. With `host.kill()` after it, this is a loss of power."""
        self.partition([host], [other for other in self.hosts if other is not host])

    def lose(self, fraction: float) -> None:
        """Drops that share of all packets, at random."""
        self._drop(f"numgen random mod 10000 < {round(fraction * 10000)}")

    def reset_connections(self, host: Host) -> None:
        """Breaks each TCP connection of the host at its next packet, until `heal`."""
        host._configure("""nft 'add table inet resets
            add chain inet resets in { type filter hook input priority 0; }
            add rule inet resets in iifname eth0 tcp flags & (syn | rst) == 0 \
                reject with tcp reset'""")
        self._resetting.add(host)

    def heal(self) -> None:
        """Ends partitions, silences, losses and resets. Limits and delays stay."""
        self._switch._configure("nft flush chain bridge faults drops")
        while self._resetting:
            self._resetting.pop()._configure("nft delete table inet resets")


@functools.cache
def _install() -> None:
    done = subprocess.run([_NEED, "iproute2", "nftables"], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(done.stderr.strip())


@functools.cache
def why_unavailable() -> str | None:
    """None if this machine can host a network with every kind of fault."""
    try:
        with Network(1) as network:
            network.lose(0.5)
            network.reset_connections(network.hosts[0])
            network.hosts[0].limit(10**9)
            network.hosts[0].delay(0.001)
    except (Unavailable, FileNotFoundError) as error:
        return f"this machine cannot host network namespaces: {error}"
    return None


def network_or_skip(hosts: int) -> Network:
    """For a test."""
    import pytest

    if reason := why_unavailable():
        pytest.skip(reason)
    return Network(hosts)
