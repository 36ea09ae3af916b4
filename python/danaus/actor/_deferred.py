"""Futures whose result comes from a coroutine."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Generator
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from danaus.actor._future import Future, Promise, in_thread

P = ParamSpec("P")
R = TypeVar("R")

# A loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


class _Deferred(Promise[R]):
    __slots__ = ("_context", "_unstarted")

    def __init__(self, body: Callable[[], Coroutine[Any, Any, R]]) -> None:
        super().__init__()
        self._context = contextvars.copy_context()
        self._unstarted = [body]

    def _claim(self) -> Coroutine[Any, Any, None] | None:
        """Gives the work to the first reader only."""
        try:
            return self._run(self._unstarted.pop())
        except IndexError:
            return None

    async def _run(self, body: Callable[[], Coroutine[Any, Any, R]]) -> None:
        try:
            self.complete(await body())
        except Exception as error:
            self.complete(None, error)
        except BaseException as error:
            self.complete(None, RuntimeError(f"the future's coroutine was ended by {error!r}"))
            raise

    def _wait(self, timeout: float | None = None) -> tuple[Any, Exception | None]:
        if work := self._claim():
            self._context.run(in_thread, partial(asyncio.run, work))
        return super()._wait(timeout)

    def __await__(self) -> Generator[Any, None, R]:
        if work := self._claim():
            task = asyncio.create_task(work, context=self._context)
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
        return super().__await__()


def returns_future(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Future[R]]:
    """Makes an `async def` return a `Future`. Its body runs once, when that is first read.

    `await` runs it on the caller's loop, and `get` on a loop in another thread.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return _Deferred(partial(function, *args, **kwargs))

    return call
