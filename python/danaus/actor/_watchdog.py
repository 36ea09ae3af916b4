"""Gives up on an import that has long done nothing at all. A process's root thread runs it."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable

from danaus import _actor, _settings

# Time alone would not do: it also passes while the process is suspended.
_REPEATS = 4

OnIdle = Callable[[str, str], None]


class Vigil:
    """`on_idle` gets a cause, and the stack of the thread that called `enter`."""

    def __init__(self, what: str, setting: str, on_idle: OnIdle) -> None:
        self._what = what
        self._setting = setting
        self._on_idle = [on_idle]
        self._limit = _settings.limit(setting)
        self._thread = 0
        self._sample: int | None = None
        self._repeats = 0
        self.due = time.monotonic() + self._limit / _REPEATS

    def enter(self, thread: int) -> None:
        self._thread = thread

    def end(self) -> bool:
        """Whether this call was the first."""
        return self._take() is not None

    def _take(self) -> OnIdle | None:
        try:
            return self._on_idle.pop()
        except IndexError:
            return None

    @property
    def has_ended(self) -> bool:
        return not self._on_idle

    def look(self, sample: int) -> None:
        is_same = self._thread and sample == self._sample
        self._sample, self._repeats = sample, self._repeats + 1 if is_same else 0
        self.due = time.monotonic() + self._limit / _REPEATS
        if self._repeats >= _REPEATS and (on_idle := self._take()):
            frame = sys._current_frames().get(self._thread)
            on_idle(
                f"{self._what} made no progress for {self._setting} ({self._limit:g} s)",
                "".join(["It is waiting here:\n", *traceback.format_stack(frame)]) if frame else "",
            )


class Watchdog:
    """Not safe between threads, but for `Vigil.enter` and `Vigil.end`."""

    def __init__(self) -> None:
        self._vigils: list[Vigil] = []

    def add(self, vigil: Vigil) -> None:
        self._vigils.append(vigil)

    def patrol(self) -> float | None:
        """Returns the seconds until it is next needed. With nothing starting, that is never."""
        self._vigils = [vigil for vigil in self._vigils if not vigil.has_ended]
        if not self._vigils:
            return None
        now = time.monotonic()
        if due := [vigil for vigil in self._vigils if vigil.due <= now]:
            sample = _actor.activity()
            for vigil in due:
                vigil.look(sample)
        return max(min(vigil.due for vigil in self._vigils) - now, 0)
