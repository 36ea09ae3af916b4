"""An actor with async endpoints, on an event loop of its own."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Collection, Coroutine
from contextlib import suppress
from typing import Any

from danaus import _actor
from danaus.actor import _wakeups
from danaus.actor._actor_mesh import Birth
from danaus.actor._errors import Account
from danaus.actor._event_loop import ActorLoop
from danaus.actor._runner import Handler, Runner
from danaus.errors import ClosedError


async def _cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


class AsyncRunner(Runner):
    def __init__(self, spawn: _actor.Message, birth: Birth) -> None:
        super().__init__(spawn, birth)
        self._loop: ActorLoop | None = None
        self._ended: asyncio.Future[None] | None = None
        self._mail: asyncio.Future[_actor.Message] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: deque[_actor.Message] = deque()
        self._supervisor: asyncio.Task[None] | None = None

    def _drive(self) -> None:
        """No task lasts the actor's life, so code that cancels all tasks does not end it."""
        loop = self._loop = ActorLoop(self._port, self._on_signal)
        asyncio.set_event_loop(loop)
        ended = self._ended = loop.create_future()
        try:
            self._run_until(loop.create_task(self._begin_life()))
            self._run_until(ended)
            ending = loop.create_task(self._retire())
            self._run_until(ending)
            if ending.cancelled():
                cause = "its own code cancelled the task that was stopping it"
                self.fail(Account.of_event(self._instance, cause))
        except ClosedError:
            # Nothing can run any more, so tasks that are left pending are not news.
            loop.set_exception_handler(lambda _loop, _context: None)
            raise
        finally:
            self._loop = None
            asyncio.set_event_loop(None)
            loop.close()

    def _run_until(self, future: asyncio.Future[None]) -> None:
        while not future.done():
            # asyncio lets these two out of any task, and the loop stays usable.
            try:
                with suppress(asyncio.CancelledError):
                    future.get_loop().run_until_complete(future)
            except (SystemExit, KeyboardInterrupt) as error:
                self._fail_in("a task", error)

    def _stop_serving(self) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_result(None)

    def _wake(self) -> None:
        if loop := self._loop:
            with suppress(RuntimeError):  # It has just closed.
                loop.call_soon_threadsafe(self._stop_serving)

    async def _result(self, awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    async def _begin_life(self) -> None:
        self._construct()
        self._keep_taking_mail()

    async def _retire(self) -> None:
        if self._failure and self._supervisor:
            self._tasks.add(self._supervisor)
        await _cancel(set(self._tasks))
        await super()._retire()
        await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
        await asyncio.get_running_loop().shutdown_asyncgens()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _keep_taking_mail(self, _previous: object = None) -> None:
        if self._ending:
            self._stop_serving()
        else:
            self._start(self._take_mail()).add_done_callback(self._keep_taking_mail)

    async def _take_mail(self) -> None:
        assert self._loop is not None
        try:
            while not self._ending:
                # A cancellation may have come between a message and its handling.
                if self._mail is None or self._mail.cancelled():
                    self._mail = self._loop.next_mail()
                message = await self._mail
                self._mail = None
                await self._handle(message)
                del message
        except Exception as error:
            self._fail_in("the runtime", error)

    async def _handle(self, message: _actor.Message) -> None:
        if self._ending or message.kind == _actor.STOP:
            self._ending = True
            return
        handler = self._handler(message)
        if handler.concurrent:
            self._start(self._invoke(message, handler))
        else:
            await self._invoke(message, handler)

    def _raised(self, message: _actor.Message, handler: Handler, error: BaseException) -> None:
        if not (self._ending and isinstance(error, asyncio.CancelledError)):
            super()._raised(message, handler, error)

    def _on_signal(self, signal: _actor.Message) -> None:
        if signal.kind == _actor.READY:
            _wakeups.wake(signal.tag)
        elif signal.kind == _actor.FAILURE:
            self._failures.append(signal)
            if self._supervisor is None:
                self._keep_supervising()
        elif not self._ending:
            self._undelivered(signal)

    def _keep_supervising(self, _previous: object = None) -> None:
        """Beside the current message, and ahead of the next."""
        assert self._loop is not None
        self._loop.holds_mail = bool(self._failures)
        self._supervisor = None
        if self._failures:
            self._supervisor = self._loop.create_task(self._supervise_all())
            self._supervisor.add_done_callback(self._keep_supervising)

    async def _supervise_all(self) -> None:
        while self._failures:
            await self._supervise(self._failures.popleft())

    async def _settle_signals(self) -> None:
        while signal := self._port.receive(_actor.SIGNALS, 0):
            self._on_signal(signal)
        while self._supervisor:
            await asyncio.wait([self._supervisor])
