"""An asyncio loop that sleeps on an actor's mailbox, so that a sender wakes it directly."""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Callable
from typing import Any

from danaus import _actor


class _MailboxSelector(selectors.EpollSelector):
    def __init__(self, receive: Callable[[float | None], None]) -> None:
        super().__init__()
        self._receive: Callable[[float | None], None] | None = receive

    def select(self, timeout: float | None = None) -> list[Any]:
        # A descriptor that becomes ready during the sleep interrupts it, and is seen next time.
        ready = super().select(0)
        if self._receive:
            self._receive(0 if ready else timeout)
        return ready

    def close(self) -> None:
        self._receive = None
        super().close()


class ActorLoop(asyncio.SelectorEventLoop):
    """Signals go to `on_signal` as they come. Mail stays in the mailbox until it is asked for.

    Running it raises ClosedError once the actor has ended.
    """

    def __init__(self, port: _actor.Port, on_signal: Callable[[_actor.Message], None]) -> None:
        self.port = port
        self.holds_mail = False
        self._on_signal = on_signal
        self._next_mail: asyncio.Future[_actor.Message] | None = None
        selector = _MailboxSelector(self._receive)
        super().__init__(selector)
        port.watch(selector.fileno())

    def next_mail(self) -> asyncio.Future[_actor.Message]:
        self._next_mail = self.create_future()
        return self._next_mail

    def _receive(self, timeout: float | None) -> None:
        waiter = self._next_mail
        if waiter and (self.holds_mail or waiter.done()):
            waiter = None
        message = self.port.receive(_actor.ANY if waiter else _actor.SIGNALS, timeout)
        if waiter and message and message.kind < _actor.FAILURE:
            self._next_mail = None
            waiter.set_result(message)
            return
        while message:
            self._on_signal(message)
            message = self.port.receive(_actor.SIGNALS, 0)

    def close(self) -> None:
        if not self.is_closed():
            self.port.watch(-1)
        super().close()
