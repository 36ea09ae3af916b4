"""The Lighthouse's server and client, with torchft's names."""

import json
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

from danaus import _quorum

__all__ = [
    "LighthouseClient",
    "LighthouseServer",
    "ManagerClient",
    "ManagerServer",
    "Quorum",
    "QuorumMember",
    "Timestamp",
]


class LighthouseServer:
    """Serves on loopback from construction until `shutdown`.

    `quorum_tick_ms` has no effect: a quorum forms as soon as it can. A server that is given the
    `state_file` and address of one that died takes over its run, with no step lost.

    The first quorum waits for `replicas`, up to the join timeout. After `total_steps` the run is
    over, and a late joiner takes the final state.
    """

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int | None = None,
        quorum_tick_ms: int | None = None,
        heartbeat_timeout_ms: int | None = None,
        *,
        hang_timeout_ms: int | None = None,
        state_file: str | None = None,
        replicas: int | None = None,
        total_steps: int | None = None,
    ) -> None:
        self._lighthouse = _quorum.Lighthouse(
            bind,
            state_file=state_file,
            replicas=replicas,
            min_replicas=min_replicas,
            total_steps=total_steps,
            join_timeout=0.1 if join_timeout_ms is None else join_timeout_ms / 1000,
            heartbeat_timeout=5 if heartbeat_timeout_ms is None else heartbeat_timeout_ms / 1000,
            hang_timeout=None if hang_timeout_ms is None else hang_timeout_ms / 1000,
            keep_events=False,
        )

    def address(self) -> str:
        return f"http://{self._lighthouse.address}"

    def shutdown(self) -> None:
        self._lighthouse.close()


@dataclass(frozen=True)
class Timestamp:
    seconds: int
    nanos: int


@dataclass(frozen=True)
class QuorumMember:
    replica_id: str
    address: str
    store_address: str
    step: int
    world_size: int
    shrink_only: bool
    data: dict[Any, Any] | None


@dataclass(frozen=True)
class Quorum:
    quorum_id: int
    participants: list[QuorumMember]
    created: Timestamp


class LighthouseClient:
    """Forms quorums by torchft's rules, for a program with a protocol of its own.

    These quorums are apart from those of `Manager`s on the same Lighthouse.
    """

    def __init__(self, addr: str, connect_timeout: timedelta) -> None:
        self._address = addr
        _quorum.reach(addr, connect_timeout.total_seconds())

    def heartbeat(self, replica_id: str, timeout: timedelta = timedelta(seconds=5)) -> None:
        _quorum.heartbeat(self._address, replica_id, timeout.total_seconds())

    def quorum(
        self,
        replica_id: str,
        timeout: timedelta,
        address: str = "",
        store_address: str = "",
        step: int = 0,
        world_size: int = 0,
        shrink_only: bool = False,
        data: dict[Any, Any] | None = None,
    ) -> Quorum:
        """Waits for the next quorum that holds `replica_id`. `data` must be JSON-able."""
        request = json.dumps([address, store_address, step, world_size, shrink_only, data])
        quorum_id, answers = _quorum.roll_call(
            self._address, replica_id, request.encode(), shrink_only, timeout.total_seconds()
        )
        participants = [QuorumMember(name, *json.loads(fields)) for name, fields in answers]
        return Quorum(quorum_id, participants, Timestamp(*divmod(time.time_ns(), 10**9)))


class _NotOffered:
    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"Danaus has no {cls.__name__}: each rank of a Manager talks to the Lighthouse itself"
        )


class ManagerServer(_NotOffered):
    """Importable for scripts that name it, but it cannot be made."""


class ManagerClient(_NotOffered):
    """Importable for scripts that name it, but it cannot be made."""
