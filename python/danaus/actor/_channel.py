"""Channels: a port that anyone may send to, and a receiver that stays with its opener."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from danaus import _actor
from danaus.actor._context import context
from danaus.actor._errors import refusal
from danaus.actor._future import Future
from danaus.actor._members import value_of
from danaus.errors import ClosedError, FullError, TooBigError

T = TypeVar("T")


class Port(Generic[T]):
    """The sending end. It can travel in messages, and any thread may use it.

    A message that cannot be delivered is logged, unless `return_undeliverable` is False.
    """

    def __init__(self, address: _actor.Address | None, rank: int | None, once: bool) -> None:
        self._address = address
        self._rank = rank
        self._once = once
        self._used = False
        # Only the ports of replies have a rank, and a caller is free to lose interest.
        self.return_undeliverable = rank is None

    def send(self, obj: T) -> None:
        """Returns at once, unless the receiver is a whole mailbox behind."""
        self._send(obj, 0)

    def exception(self, exception: BaseException) -> None:
        """Makes the matching `recv`, or the call, raise `exception`."""
        if not isinstance(exception, BaseException):
            raise TypeError(f"expected an exception, not {exception!r}")
        self._send(exception, _actor.REPLY_ERROR)

    def _send(self, value: object, tag: int) -> None:
        if self._once and self._used:
            raise RuntimeError("this port carries one message, and has already sent it")
        if self._address is not None:
            node, port = self._address
            tag |= _actor.REPLY_UNRANKED if self._rank is None else 0
            sender, quiet = context().actor_instance._port, not self.return_undeliverable
            try:
                _actor.Route((node,), port).send(sender, value, self._rank or 0, tag, quiet)
            except (FullError, TooBigError) as error:
                raise refusal("a port", error) from None
        self._used = True


class _Inbox:
    def __init__(self, port: _actor.Port, once: bool) -> None:
        self.port = port
        self.once = once
        self.spent = False
        self.lock = threading.Lock()


class _Arrival(Future[T]):
    """Takes a message only when it is read, so one that nobody reads swallows none."""

    __slots__ = ("_convert", "_inbox", "_message")

    def __init__(self, inbox: _Inbox, convert: Callable[[_actor.Message], T]) -> None:
        self._outcome = None
        self._source = inbox.port
        self._inbox = inbox
        self._convert = convert
        self._message: _actor.Message | Exception | None = None

    def _is_ready(self, timeout: float) -> bool:
        inbox = self._inbox
        if self._message is None and (inbox.spent or inbox.port.wait(timeout)):
            with inbox.lock:
                if self._message is None:
                    self._message = self._take()
        return self._message is not None

    def _take(self) -> _actor.Message | Exception | None:
        if self._inbox.spent:
            return RuntimeError("this channel carries one message, which has been received")
        try:
            message = self._inbox.port.receive(_actor.MAIL, 0)
        except ClosedError as error:
            return error
        self._inbox.spent = self._inbox.once and message is not None
        return message

    def _read(self) -> T:
        if isinstance(self._message, Exception):
            raise self._message
        assert self._message is not None
        return self._convert(self._message)

    def _describe(self) -> str:
        return "recv()"


def _ranked_value_of(message: _actor.Message) -> tuple[int, Any]:
    if message.tag & _actor.REPLY_UNRANKED:
        raise ValueError("the message has no rank: only an endpoint's replies have one")
    return message.rank, value_of(message)


class PortReceiver(Generic[T]):
    """The receiving end. The channel closes when this is dropped."""

    def __init__(self, inbox: _Inbox, convert: Callable[[_actor.Message], T]) -> None:
        self._inbox = inbox
        self._convert = convert

    def recv(self) -> Future[T]:
        """The next message."""
        return _Arrival(self._inbox, self._convert)

    def ranked(self) -> PortReceiver[tuple[int, T]]:
        """The same channel, giving each reply with the rank that it came from."""
        return PortReceiver(self._inbox, _ranked_value_of)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PortReceiver stays with its opener: send the Port instead")


class Channel(Generic[T]):
    @staticmethod
    def open(once: bool = False) -> tuple[Port[T], PortReceiver[T]]:
        """With `once`, the channel carries one message."""
        port = context().actor_instance._port.node.open_port()
        return Port(port.address, None, once), PortReceiver(_Inbox(port, once), value_of)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[T], PortReceiver[tuple[int, T]]]:
        port, receiver = Channel[T].open(once)
        return port, receiver.ranked()
