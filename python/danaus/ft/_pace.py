"""How much of its time a replica waits for the others. The one that waits least is the slowest."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

_paces = logging.getLogger("danaus.ft.pace")

# Reports thin out, so that a long run's record stays short.
_FIRST_SECONDS, _LONGEST_SECONDS = 1.0, 300.0


class Pace:
    def __init__(self) -> None:
        self._interval = _FIRST_SECONDS
        self._since: float | None = None
        self._commits, self._waited = 0, 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._waited += time.monotonic() - began

    def committed(self) -> None:
        now = time.monotonic()
        if self._since is not None:
            self._commits += 1
            if now < self._since + self._interval:
                return
            pace = {"commits": self._commits, "seconds": now - self._since, "waited": self._waited}
            _paces.debug("%s", pace, extra={"pace": pace})
            self._interval = min(2 * self._interval, _LONGEST_SECONDS)
        self._since, self._commits, self._waited = now, 0, 0.0
