"""Waking coroutines that wait for a call, a channel or a promise.

The runtime tells one port when a source is ready. If all who wait run on one actor's loop, it is
that actor's port. Otherwise it is the port of a relay thread, which no loop can hold up.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from danaus import _actor
from danaus.actor._event_loop import ActorLoop
from danaus.errors import ClosedError

Source = _actor.Call | _actor.Port

# The relay costs about this long, so a lone waiter on a foreign loop first waits in place.
_LINGER_SECONDS = 200e-6
# How long a task whose futures are always ready may keep its loop from other tasks and timers.
_TURN_SECONDS = 1e-3

# Reentrant, because the collector may end an abandoned coroutine anywhere.
_lock = threading.RLock()
_waiters: dict[int, list[asyncio.Future[None]]] = {}
_relays: dict[_actor.Node, _actor.Port] = {}


class _Turn(threading.local):
    ends_at = 0.0


_turn = _Turn()


def turn_is_over() -> bool:
    """Whether the caller must yield to its loop, after which it has a new turn."""
    now = time.monotonic()
    if now < _turn.ends_at:
        return False
    _turn.ends_at = now + _TURN_SECONDS
    return True


def linger() -> float:
    return 0 if _waiters or isinstance(asyncio.get_running_loop(), ActorLoop) else _LINGER_SECONDS


async def wait(source: object, watch: Callable[[Callable[[Source], _actor.Port]], None]) -> None:
    """Ends at `wake(id(source))`, which `watch` arranges, given a way to choose the port."""
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    with _lock:
        waiters = _waiters.setdefault(id(source), [])
        waiters.append(waiter)
    try:

        def choose_port(watched: Source) -> _actor.Port:
            if isinstance(loop, ActorLoop) and all(each.get_loop() is loop for each in waiters):
                return loop.port
            return _relay(watched.node)

        with _lock:
            watch(choose_port)
        await waiter
    finally:
        with _lock:
            if _waiters.get(id(source)) is waiters:
                waiters.remove(waiter)
                if not waiters:
                    del _waiters[id(source)]


def wake(source_id: int) -> None:
    with _lock:
        waiters = _waiters.pop(source_id, ())
    running = asyncio._get_running_loop()
    for waiter in waiters:
        if waiter.get_loop() is running:
            _release(waiter)
        else:
            with suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(_release, waiter)


def _release(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _relay(node: _actor.Node) -> _actor.Port:
    if node not in _relays:
        port = _relays[node] = node.open_port()
        threading.Thread(target=_run_relay, args=(port,), name="danaus-relay", daemon=True).start()
    return _relays[node]


def _run_relay(port: _actor.Port) -> None:
    with suppress(ClosedError):
        while True:
            if message := port.receive(_actor.SIGNALS, None):
                wake(message.tag)
    with _lock:
        del _relays[port.node]
        for source_id in list(_waiters):
            wake(source_id)


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _waiters.clear()


os.register_at_fork(after_in_child=_forget_parent)
