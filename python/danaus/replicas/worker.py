"""The actors in each of a replica's procs."""

import logging
import os
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from danaus import _link, _notices
from danaus.actor import Actor, Port, current_rank, endpoint
from danaus.actor._shelter import is_sheltered_from
from danaus.errors import FencedError
from danaus.replicas import faults
from danaus.replicas.job import Event, Failure, Report, Work
from danaus.replicas.seat import Seat


@dataclass(frozen=True)
class Raised:
    """An exception that ended a rank's work."""

    failure: Failure
    at: float
    secondary: bool
    """It only follows from a fault elsewhere."""


_raised: Raised | None = None


class _PaceReporter(logging.Handler):
    def __init__(self, replica: int, report: Report) -> None:
        super().__init__()
        self._replica, self._report = replica, report

    def emit(self, record: logging.LogRecord) -> None:
        about = {"t": record.created, "event": "pace", "replica": self._replica}
        self._report(about | vars(record)["pace"])


class Worker(Actor):
    """Does one rank's work, and keeps it afterwards: a finished trainer is still a donor."""

    def __init__(self, make: Callable[[Seat, Report], Work], events: Port[Event]) -> None:
        self._make = make
        self._events = events
        self._rank = current_rank().rank
        self._store_fd: int | None = None

    @endpoint
    def open_store(self, seat: Seat) -> tuple[str, int]:
        """Listens at once, so that no other process can take the port."""
        host = _address_for_siblings(seat)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        port: int = listener.getsockname()[1]
        self._store_fd = listener.detach()
        return host, port

    @endpoint
    def run(self, seat: Seat) -> Any:
        def work() -> Any:
            interface = _link.interface_name(_address_for_siblings(seat))
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if seat.rank == 0:
                paces = logging.getLogger("danaus.ft.pace")
                paces.setLevel(logging.DEBUG)
                paces.propagate = False
                paces.addHandler(_PaceReporter(seat.replica, self._events.send))
            own_seat = replace(seat, store_fd=self._store_fd)
            self._work = self._make(own_seat, self._events.send)
            return self._work.run()

        return self._attempt(work)

    @endpoint
    def invoke(self, method: str) -> Any:
        return self._attempt(getattr(self._work, method))

    @endpoint
    def exit(self) -> None:
        """Waits its turn behind the work. Ranks that wait for this one in a collective fail."""
        os._exit(1)

    def _attempt(self, work: Callable[[], Any]) -> Any:
        """Gives the result, or Raised."""
        global _raised
        _raised = None
        try:
            return work()
        except (Exception, KeyboardInterrupt) as error:
            at = time.time()
            failure = Failure(describe(error), self._rank, traceback.format_exc())
            _raised = Raised(failure, at, isinstance(error, FencedError))
            traceback.print_exc()
            return _raised


class Attendant(Actor):
    """Answers for a proc whose worker is busy."""

    @endpoint
    def raised(self) -> Raised | None:
        return _raised

    @endpoint
    def arm(self, kind: str) -> None:
        faults.arm(kind)

    @endpoint
    def end_if_sheltered(self, number: int) -> None:
        """Below a worker, SIGTERM does nothing to a script that has no handler for it."""
        if is_sheltered_from(number):
            os._exit(128 + number)

    @endpoint
    def ask_to_leave(self) -> None:
        _notices.leave.set()

    @endpoint
    def ask_to_save(self) -> None:
        _notices.save.set()


def _address_for_siblings(seat: Seat) -> str:
    """Torch's store and Gloo ask for no key, so they leave loopback only when they must."""
    return (_link.interface(seat.lighthouse) if seat.hosts > 1 else None) or "127.0.0.1"


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
