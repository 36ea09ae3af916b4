"""Deadlines for torch's futures and for blocks of code."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch
from torch.futures import Future

from danaus.ft._work import complete

_T = TypeVar("_T")


def _call_after(timeout: timedelta, callback: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(timeout.total_seconds(), callback)
    timer.daemon = True
    timer.start()
    return timer


def _too_late(timeout: timedelta) -> TimeoutError:
    return TimeoutError(f"the future did not complete within {timeout}")


def future_timeout(fut: Future[_T], timeout: timedelta) -> Future[_T]:
    """A future with the outcome of `fut`, or a TimeoutError if that takes longer than `timeout`."""
    if fut.done():
        return fut
    timed: Future[_T] = Future()
    first = threading.Lock()

    def expire() -> None:
        if first.acquire(blocking=False):
            timed.set_exception(_too_late(timeout))  # type: ignore[arg-type]

    def forward(done: Future[_T]) -> None:
        timer.cancel()
        if first.acquire(blocking=False):
            complete(timed, done.wait)

    timer = _call_after(timeout, expire)
    fut.add_done_callback(forward)
    return timed


def future_wait(fut: Future[_T], timeout: timedelta) -> _T:
    """The result of `fut`, or a TimeoutError."""
    done = threading.Event()
    fut.add_done_callback(lambda _: done.set())
    if not done.wait(timeout.total_seconds()):
        raise _too_late(timeout)
    return fut.wait()


@contextlib.contextmanager
def context_timeout(callback: Callable[[], None], timeout: timedelta) -> Iterator[None]:
    """Calls `callback`, on another thread, if the block is still running after `timeout`."""
    timer = _call_after(timeout, callback)
    try:
        yield
    finally:
        timer.cancel()


def stream_timeout(callback: Callable[[], None], timeout: timedelta) -> None:
    """Calls `callback` if what is now queued on the accelerator has not run after `timeout`."""
    if torch.accelerator.is_available():
        event = torch.accelerator.current_stream().record_event()
        _call_after(timeout, lambda: None if event.query() else callback())
