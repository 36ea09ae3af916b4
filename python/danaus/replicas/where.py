"""Where a run's hosts come from, and how its replicas are spread over them."""

import dataclasses
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from danaus.errors import UsageError

SOURCES = ("local", "process", "slurm", "kubernetes", "skypilot")

_TCP_ADDRESS = re.compile(
    r"(?:tcp://)?(\[[0-9a-f:.]+(?:%[\w.-]+)?\]|[\w.-]+):([0-9]{1,5})/?", re.ASCII | re.IGNORECASE
)
_RANGES = {
    "hosts_per_replica": (1, 1024),
    "replicas_per_host": (1, 1024),
    "spares": (0, 1024),
    "gpus": (0, 1024),
}


@dataclass(frozen=True, kw_only=True)
class Where:
    """Fields are named after their flags."""

    on: str = "local"
    on_option: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    hosts_per_replica: int = 1
    replicas_per_host: int | None = None
    spares: int = 0
    gpus: int | None = None
    host_timeout: float = 30.0

    @property
    def is_local(self) -> bool:
        """The replicas are children of the controller's own host agent."""
        return self.on == "local" and not self.hosts

    @property
    def is_one_machine(self) -> bool:
        return self.is_local or self.on == "process"

    @property
    def options(self) -> dict[str, str]:
        return dict(option.split("=", 1) for option in self.on_option)

    def with_agents_for(self, faults: Iterable[str]) -> Self:
        """The `host` fault kills an agent, so on one machine each replica gets its own."""
        wanted = self.is_local and "host" in faults
        return dataclasses.replace(self, on="process") if wanted else self

    def berths_per_host(self, replicas: int) -> int:
        """How many replicas, or parts of replicas, share a host."""
        if self.is_local:
            return replicas
        if self.replicas_per_host or not self.hosts:
            return self.replicas_per_host or 1
        return math.ceil(replicas / ((len(self.hosts) - self.spares) // self.hosts_per_replica))

    def hosts_needed(self, replicas: int) -> int:
        groups = math.ceil(replicas / self.berths_per_host(replicas))
        return groups * self.hosts_per_replica + self.spares

    def check_hosts(self, replicas: int, faults: Iterable[str]) -> None:
        """Raises UsageError if a flag is out of range, or at odds with another."""
        if self.on not in SOURCES:
            raise UsageError(f"--on must be one of {', '.join(SOURCES)}, not {self.on!r}")
        for field, (least, most) in _RANGES.items():
            if (value := getattr(self, field)) is not None and not least <= value <= most:
                raise UsageError(f"{flag(field)} must be from {least} to {most:,}, not {value}")
        if not 0 < self.host_timeout < math.inf:
            raise UsageError(f"--host-timeout must be above zero, not {self.host_timeout}")
        for option in self.on_option:
            if not option.partition("=")[0] or "=" not in option:
                raise UsageError(f"--on-option must be NAME=VALUE, not {option!r}")
        self._check_source()
        if self.hosts:
            self._check_count(replicas)
        if "host" in faults and (sharing := self.berths_per_host(replicas)) > 1:
            raise UsageError(
                f"--fault host needs each replica on hosts of its own, and {sharing} share a host"
            )

    def _check_source(self) -> None:
        if self.hosts and self.on != "local":
            raise UsageError(f"--hosts names running workers, and --on {self.on} starts others")
        for field in ("on_option", "gpus"):
            if self.on == "local" and getattr(self, field) != getattr(Where, field):
                raise UsageError(f"{flag(field)} needs --on with a scheduler")
        for field in ("hosts_per_replica", "replicas_per_host", "spares", "host_timeout"):
            if self.is_local and getattr(self, field) != getattr(Where, field):
                raise UsageError(f"{flag(field)} needs --on or --hosts")

    def _check_count(self, replicas: int) -> None:
        needed = self.hosts_per_replica + self.spares
        if len(self.hosts) >= needed:
            needed = self.hosts_needed(replicas)
        if len(self.hosts) < needed:
            raise UsageError(f"these flags need {needed} hosts, and --hosts has {len(self.hosts)}")


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def read_hosts(texts: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """Workers' addresses, parted by commas, semicolons or white space. Raises UsageError.

    Each text comes after the words with which an error is to begin.
    """
    hosts: dict[str, None] = {}
    for where, text in texts:
        for word in re.findall(r"[^\s,;]+", text):
            if (address := _address(word)) is None:
                examples = "such as node1:26600 or [fd00::1]:26600"
                raise UsageError(f"{where}: {word[:300]!r} is not a worker's address, {examples}")
            if address in hosts:
                raise UsageError(f"{where} names {word} twice")
            hosts[address] = None
    if not hosts:
        raise UsageError("--hosts needs the address of at least one worker, such as node1:26600")
    return tuple(hosts)


def _address(word: str) -> str | None:
    if word.startswith("ipc://") and word != "ipc://":
        return word
    written = _TCP_ADDRESS.fullmatch(word)
    if not written or not 0 < int(written[2]) < 1 << 16:
        return None
    return f"tcp://{written[1]}:{int(written[2])}"
