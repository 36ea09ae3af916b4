"""What carries requests for procs, and their events, between a client and a worker."""

from __future__ import annotations

import os
import pickle
import socket
import struct
import threading
from contextlib import suppress
from typing import Any, Protocol

from danaus import _actor
from danaus.errors import AuthenticationError, ClosedError, DanausError, ProtocolError

# Changes whenever the frames do, or what a proc is told at birth.
VERSION = 2
_HEAD = struct.Struct("<4sIQ")
_MAGIC = b"DNWK"
_MAX_FRAME_BYTES = 1 << 30
_DELIVERY_SECONDS = 5.0
_CREDENTIALS = struct.Struct("iII")


class Connection(Protocol):
    def send(self, frame: object, fd: int = -1) -> None:
        """A lost connection is left for the receiving thread to find."""

    def deliver(self, frame: object) -> None:
        """As `send`, for a process that is about to exit."""

    def receive(self) -> tuple[Any, int]:
        """A frame, and a descriptor or -1. Raises EOFError when the other end has gone."""

    def hang_up(self) -> None:
        """Ends `receive`. Takes no lock that Python code holds, so a finalizer may call it."""

    def close(self) -> None:
        """Ends the other end's `receive`."""


class SocketConnection:
    """Frames of pickle over a Unix socket, between processes of one user (M4)."""

    def __init__(self, connected: socket.socket) -> None:
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        user = _CREDENTIALS.unpack(credentials)[1]
        if user != os.geteuid():
            connected.close()
            raise AuthenticationError(f"the other end belongs to user {user}, not {os.geteuid()}")
        self._socket = connected
        self._sending = threading.Lock()

    def send(self, frame: object, fd: int = -1) -> None:
        body = pickle.dumps(frame)
        head = _HEAD.pack(_MAGIC, VERSION, len(body))
        with self._sending, suppress(OSError):
            socket.send_fds(self._socket, [head], [] if fd < 0 else [fd], socket.MSG_NOSIGNAL)
            self._socket.sendall(body, socket.MSG_NOSIGNAL)

    def deliver(self, frame: object) -> None:
        self.send(frame)

    def receive(self) -> tuple[Any, int]:
        try:
            head, fds, _, _ = socket.recv_fds(self._socket, _HEAD.size, 1)
            for fd in fds:
                os.set_inheritable(fd, False)
            magic, version, size = _HEAD.unpack(head + self._read(_HEAD.size - len(head)))
            if (magic, version) != (_MAGIC, VERSION) or size > _MAX_FRAME_BYTES:
                raise ProtocolError("the other end is not this version of Danaus")
            return pickle.loads(self._read(size)), fds[0] if fds else -1
        except OSError as error:
            raise EOFError(str(error)) from None

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._socket.recv(size - len(data))):
                raise EOFError("the connection was closed")
            data += piece
        return data

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self._sending:
            with suppress(OSError):  # A forked child may hold it open.
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()


class PortConnection:
    """Frames as messages between two ports, which may be on different hosts.

    So they are authenticated (M4) and survive a reconnect (M1) as all messages do, and silence is
    found without the GIL (M3). A message with no frame is the last.
    """

    def __init__(self, port: _actor.Port, other: _actor.Address) -> None:
        self._port = port
        self._route = _actor.Route(other[:1], other[1])
        self._is_hung_up = False
        self._loss: str | None = None
        self._watch = None if other[0] == port.node.id else port.node.watch(other[0])
        if self._watch:
            self._watch.notify(port, 0)

    def send(self, frame: object, fd: int = -1) -> None:
        with suppress(DanausError):
            self._route.send(self._port, frame, 0, 0, True)

    def deliver(self, frame: object) -> None:
        with suppress(DanausError):
            self._route.call(self._port.node.root, frame).wait(_DELIVERY_SECONDS)

    def receive(self) -> tuple[Any, int]:
        with suppress(ClosedError):
            while not self._is_hung_up:
                # The news of a loss overtakes mail, which must be read first.
                message = self._port.receive(_actor.ANY, 0 if self._loss else None)
                if message is None:
                    if self._loss:
                        raise EOFError(self._loss)
                elif message.kind != _actor.MESSAGE:
                    self._loss = self._loss or self._why_lost()
                elif frame := message.load(0):
                    message.reply(None)
                    return frame, -1
                else:
                    break
        raise EOFError("the connection was closed")

    def _why_lost(self) -> str | None:
        failure = self._watch and self._watch.failure()
        if not failure:
            return None
        _, (_, text, _) = failure
        return text.decode(errors="replace") or "it has ended"

    def hang_up(self) -> None:
        self._is_hung_up = True
        self._port.interrupt()

    def close(self) -> None:
        if not self._loss:
            self.send(None)
        self._watch = None
