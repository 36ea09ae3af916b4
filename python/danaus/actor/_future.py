"""Futures. The thread that waits takes the result itself, with no hop through another."""

from __future__ import annotations

import asyncio
import contextvars
import math
import threading
import time
import warnings
import weakref
from asyncio import _get_running_loop
from collections.abc import Callable, Generator
from typing import Any, Generic, NoReturn, TypeVar

from danaus import _actor
from danaus.actor import _wakeups

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

ChoosePort = Callable[[_wakeups.Source], _actor.Port]

# A signal that comes just before a sleep does not end it, so no sleep is longer than this.
_SLEEP_SECONDS = 0.25


class Future(Generic[R_co]):
    """A result to come. Read it with `get` or `await`, as often as you like, from any thread."""

    __slots__ = ("__weakref__", "_outcome", "_source")

    _outcome: tuple[Any, Exception | None] | None
    _source: Any

    def __init__(self) -> None:
        raise TypeError("only the runtime makes futures")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Future cannot travel: send its result, from `get()` or `await`")

    def _is_ready(self, timeout: float) -> bool:
        """Waits until `_read` would not have to. May give up early."""
        raise NotImplementedError

    def _read(self) -> R_co:
        raise NotImplementedError

    def _watch(self, choose_port: ChoosePort) -> None:
        """Has `id(self._source)` woken when `_is_ready` may have changed."""
        self._source.notify(choose_port(self._source), id(self._source))

    def _settle(self) -> tuple[Any, Exception | None]:
        outcome: tuple[Any, Exception | None]
        try:
            outcome = (self._read(), None)
        except Exception as error:
            outcome = (None, error.with_traceback(None))
        if self._outcome is None:
            self._outcome = outcome
        return self._outcome

    def _wait(self, timeout: float | None = None) -> tuple[Any, Exception | None]:
        if timeout is not None:
            self._wait_at_most(timeout)
        while self._outcome is None:
            if self._is_ready(_SLEEP_SECONDS):
                return self._settle()
        return self._outcome

    def _wait_at_most(self, timeout: float) -> None:
        if not 0 <= timeout < math.inf:
            raise ValueError(f"a timeout must be finite and not negative, not {timeout!r}")
        deadline = time.monotonic() + timeout
        left = timeout
        while self._outcome is None and not self._is_ready(min(left, _SLEEP_SECONDS)):
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"{self._describe()} did not finish in {timeout} s")

    def _describe(self) -> str:
        return "the operation"

    def get(self, timeout: float | None = None) -> R_co:
        """Blocks for the result. A TimeoutError cancels nothing: a later read can succeed."""
        if _get_running_loop() is not None:
            warnings.warn("Future.get() blocks the running event loop: use await", stacklevel=2)
        value: R_co
        value, error = self._wait(timeout)
        if error is None:
            return value
        raise error

    result = get

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Blocks, and returns what `get` would raise, or None."""
        return self._wait(timeout)[1]

    def __await__(self) -> Generator[Any, None, R_co]:
        if self._outcome is None and _wakeups.turn_is_over():
            yield
        timeout = _wakeups.linger()
        while self._outcome is None and not self._is_ready(timeout):
            yield from _wakeups.wait(self._source, self._watch).__await__()
            timeout = 0
        value: R_co
        value, error = self._outcome or self._settle()
        if error is None:
            return value
        raise error

    def as_asyncio(self) -> asyncio.Future[R_co]:
        """A new future on the running loop. Cancelling it leaves this one usable."""
        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())


class Promise(Future[R]):
    """A future that code in this process completes."""

    __slots__ = ()

    def __init__(self) -> None:
        self._outcome = None
        self._source = threading.Event()

    def complete(self, value: R | None, error: Exception | None = None) -> None:
        self._outcome = (value, error)
        self._source.set()
        _wakeups.wake(id(self._source))

    def _is_ready(self, timeout: float) -> bool:
        return bool(self._source.wait(timeout))

    def _settle(self) -> tuple[Any, Exception | None]:
        assert self._outcome is not None
        return self._outcome

    def _watch(self, choose_port: ChoosePort) -> None:
        if self._source.is_set():
            _wakeups.wake(id(self._source))


class News(Promise[str]):
    """A text that may never come. The first that is told stands. `source` is kept alive."""

    __slots__ = ("_followers", "_keeps", "_lock", "text")

    def __init__(self, source: object = None) -> None:
        super().__init__()
        self.text: str | None = None
        self._followers: weakref.WeakSet[News] = weakref.WeakSet()
        self._keeps = source
        self._lock = threading.Lock()

    def tell(self, text: str) -> None:
        with self._lock:
            if self.text:
                return
            self.text = text
        self.complete(text)
        for follower in list(self._followers):
            follower.tell(text)

    def follow(self, other: News) -> None:
        with other._lock:
            if not other.text:
                other._followers.add(self)
        if other.text:
            self.tell(other.text)


def completed(value: R | None, error: Exception | None = None) -> Future[R]:
    promise = Promise[R]()
    promise.complete(value, error)
    return promise


def in_thread(work: Callable[[], R]) -> Future[R]:
    """Starts blocking work, on behalf of the calling actor."""
    promise = Promise[R]()

    def run() -> None:
        try:
            promise.complete(work())
        except Exception as error:
            promise.complete(None, error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="danaus-task", daemon=True).start()
    return promise
