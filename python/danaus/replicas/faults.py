"""Faults that a run injects into itself, to show that it survives them."""

import ctypes
import threading

FROM_OUTSIDE = ("kill", "freeze", "lighthouse", "host")
FROM_INSIDE = ("segfault", "exception", "comms", "deadlock", "nan")
KINDS = FROM_OUTSIDE + FROM_INSIDE

_armed: set[str] = set()
_lock = threading.Lock()


class InjectedError(RuntimeError):
    """The `exception` fault."""


def arm(kind: str) -> None:
    """Makes this process suffer `kind` at its training loop's next chance."""
    with _lock:
        _armed.add(kind)


def take(kind: str) -> bool:
    """True once for each `arm`. The loop asks about `comms` and `nan`, which only it can cause."""
    with _lock:
        armed = kind in _armed
        _armed.discard(kind)
    return armed


def strike() -> None:
    """Suffers whichever of `segfault`, `exception` and `deadlock` is armed. Call it each step."""
    if take("segfault"):
        ctypes.string_at(0)
    if take("exception"):
        raise InjectedError("injected fault")
    if take("deadlock"):
        # PyDLL keeps the GIL during the call.
        pause = ctypes.PyDLL(None).pause
        while True:
            pause()
