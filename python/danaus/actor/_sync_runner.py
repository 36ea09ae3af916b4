"""An actor with sync endpoints. Ordinary calls never leave the extension's loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from danaus import _actor, _debug_hook
from danaus.actor._actor_mesh import Birth
from danaus.actor._context import current
from danaus.actor._future import Future
from danaus.actor._runner import TRACER, Handler, Runner


class SyncRunner(Runner):
    def __init__(self, spawn: _actor.Message, birth: Birth) -> None:
        super().__init__(spawn, birth)
        self._ordinary: dict[bytes, Handler] = {}

    def _drive(self) -> None:
        try:
            with suppress(StopIteration):
                self._live().send(None)
        finally:
            self._ordinary.clear()

    def _wake(self) -> None:
        self._port.interrupt()

    async def _result(self, awaitable: Awaitable[Any]) -> Any:
        if isinstance(awaitable, Future):
            return awaitable.get()

        async def wait() -> Any:
            return await awaitable

        # An async method behind `as_endpoint`.
        return asyncio.run(wait())

    async def _live(self) -> None:
        self._construct()
        await self._serve()
        await self._retire()

    async def _serve(self) -> None:
        while not self._ending:
            await self._handle(
                *self._port.serve(
                    self._ordinary,
                    current.set,
                    TRACER,
                    _debug_hook.sessions,
                    _debug_hook.invocation_ended,
                )
            )

    async def _handle(self, message: _actor.Message | None, error: BaseException | None) -> None:
        if message is None or self._ending:
            return
        if error is not None:
            self._raised(message, self._handler(message), error)
        elif message.kind == _actor.MESSAGE:
            handler = self._handler(message)
            if len(self._ordinary) > len(self._handlers):
                self._ordinary.clear()
            if not (handler.explicit_port or handler.is_async):
                self._ordinary[message.part(0)] = handler
            await self._invoke(message, handler)
        elif message.kind == _actor.STOP:
            self._ending = True
        elif message.kind == _actor.FAILURE:
            await self._supervise(message)
        elif message.kind == _actor.UNDELIVERED:
            self._undelivered(message)
