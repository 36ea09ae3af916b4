"""Whom a proc's lanes exchange tensors with: other procs, each other, and actors."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from danaus._collective import Group, Work
from danaus.actor import Future
from danaus.actor._future import Promise
from danaus.errors import ClosedError, DanausError, PeerError

# A lane waits for its earlier sends once it has this much under way (M3).
_OUTBOX_BYTES = 1 << 28
_OUTBOX_SENDS = 1 << 10


class Team(NamedTuple):
    """Procs that exchange data. Each has one lane in it, so all see one order of operations."""

    streams: tuple[int, ...]
    ranks: tuple[int, ...]


class Peers:
    """`ask` gets from the proc of a rank its address in a team."""

    def __init__(self, rank: int, ask: Callable[[int, Team], Future[str]]) -> None:
        self.rank = rank
        self._ask = ask
        self._lock = threading.Lock()
        self._groups: dict[Team, Group] = {}
        self._broken: dict[Team, str] = {}
        self._chutes: dict[tuple[int, int], SimpleQueue[list[Any]]] = {}

    def chute(self, source: int, destination: int) -> SimpleQueue[list[Any]]:
        """From one stream of this proc to another. Both ends use it in the controller's order."""
        return self._chutes.setdefault((source, destination), SimpleQueue())

    def group(self, team: Team) -> Group:
        with self._lock:
            if team not in self._groups:
                self._groups[team] = Group()
            return self._groups[team]

    @contextmanager
    def joined(self, team: Team) -> Iterator[Group]:
        """After any error the members may be out of step, so the team is given up for good."""
        if team in self._broken:
            raise PeerError(self._broken[team])
        group = self.group(team)
        try:
            if not group.epoch:
                asked = [self._ask(rank, team) for rank in team.ranks]
                group.configure(1, [address.get() for address in asked])
            yield group
        except Exception as error:
            self._broken[team] = f"the exchange among procs {list(team.ranks)} failed: {error}"
            group.close()
            raise PeerError(self._broken[team]) from None

    def close(self) -> None:
        with self._lock:
            for group in self._groups.values():
                group.close()


class Outbox:
    """The sends that a lane has left behind it, each of which keeps a copy of a tensor."""

    def __init__(self) -> None:
        self._sends: deque[tuple[Work, int]] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._sends)

    def add(self, work: Work, size: int) -> None:
        self._sends.append((work, size))
        self._bytes += size

    def sweep(self) -> None:
        while self._sends and self._sends[0][0].done():
            self._finish_first()

    def make_room(self) -> None:
        self.sweep()
        while self._bytes > _OUTBOX_BYTES or len(self._sends) > _OUTBOX_SENDS:
            self._finish_first()

    def drain(self) -> None:
        while self._sends:
            self._finish_first()

    def _finish_first(self) -> None:
        work, size = self._sends.popleft()
        self._bytes -= size
        # Only the receiver's tensor depends on a send, and it finds out for itself.
        with suppress(DanausError):
            work.wait()


class Meeting:
    """A lane hands tensors to an actor, and waits until the actor is done with them."""

    def __init__(self) -> None:
        self.inputs = Promise[list[Any]]()
        self.outputs = Promise[list[Any]]()


class Meetings:
    """Those of one controller that only one side has come to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[int, Meeting] = {}
        self._closed = False

    def arrive(self, ticket: int) -> Meeting:
        with self._lock:
            meeting = self._open.pop(ticket, None)
            if meeting is None:
                if self._closed:
                    raise self._gone()
                meeting = self._open[ticket] = Meeting()
            return meeting

    def leave(self, ticket: int) -> None:
        with self._lock:
            self._open.pop(ticket, None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._open:
                self._open.popitem()[1].inputs.complete(None, self._gone())

    @staticmethod
    def _gone() -> ClosedError:
        return ClosedError("the distributed tensors in this message ended with their controller")


_meetings: dict[int, Meetings] = {}


def meetings(engine: int) -> Meetings:
    return _meetings.setdefault(engine, Meetings())
