"""Waiting for a scheduler."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from danaus.errors import DanausError

T = TypeVar("T")

log = logging.getLogger("danaus.job")

_SILENT_SECONDS = 10.0


class JobError(DanausError):
    """Hosts could not be had, or given back. The message has the scheduler's own reason."""


@dataclass(frozen=True)
class Pending:
    reason: str


@dataclass(frozen=True)
class Patience:
    timeout: float | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise JobError("the allocation has ended")

    def until(self, look: Callable[[], T | Pending]) -> T:
        """Repeats `look` while it is pending, ever less often, and says why a long wait is long."""
        started, said = time.monotonic(), set()
        while True:
            self.check()
            found = look()
            if not isinstance(found, Pending):
                return found
            waited = time.monotonic() - started
            if self.timeout is not None and waited >= self.timeout:
                raise JobError(f"gave up after {self.timeout:g} s: {found.reason}")
            # A timeout that is about to give the reason need not be forestalled.
            ends_soon = self.timeout is not None and self.timeout <= 6 * _SILENT_SECONDS
            if waited > _SILENT_SECONDS and found not in said and not ends_soon:
                said.add(found)
                log.warning("Waiting for hosts: %s", found.reason)
            self.cancelled.wait(min(max(waited / 10, 0.1), 5.0))


def settles(condition: Callable[[], bool], seconds: float) -> bool:
    """Whether the condition comes to hold within that time."""
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(min(max(waited / 5, 0.02), 1.0))
    return True


def last_lines(text: str, count: int = 3) -> str:
    """The end of a program's output, on one line."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return "; ".join(list(dict.fromkeys(lines))[-count:])
