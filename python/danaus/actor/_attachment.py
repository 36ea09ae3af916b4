"""What the views and copies of one HostMesh share within a process: the links to its hosts."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from danaus.actor._addresses import Trust, UnixAddress, parse, trust_everyone
from danaus.actor._future import Future, News
from danaus.actor._launcher import Launcher
from danaus.actor._process import Process, process

if TYPE_CHECKING:
    from danaus.actor._proc_mesh import ProcMesh
    from danaus.actor._worker_link import WorkerLink

# A worker's address, or None for the machine that the program started on.
Address = str | Future[str] | None

_lock = threading.RLock()
_by_token: weakref.WeakValueDictionary[bytes, Attachment] = weakref.WeakValueDictionary()


class Attachment:
    """Its links close when it is no longer used, and their last procs have ended."""

    def __init__(
        self, addresses: Sequence[Address], trust: Trust, origin: int = 0, token: bytes = b""
    ) -> None:
        self.addresses = addresses
        self.spawned: list[ProcMesh] = []
        self.ended = False
        # The procs that serve as its workers, if it started them itself.
        self.workers: ProcMesh | None = None
        self.news: dict[object, News] = {}
        self._trust = trust
        # The gateway of the machine where `trust.key_file` is a path.
        self._origin = origin
        self._token = token or os.urandom(16)
        self._links: dict[int, WorkerLink] = {}
        # By rank, what other processes had found out: the node of a worker that was up (0 for one
        # on a Unix socket), and why one was lost.
        self._gateways: dict[int, int] = {}
        self._losses: dict[int, str] = {}
        _by_token[self._token] = self

    def address(self, rank: int) -> str | None:
        address = self.addresses[rank]
        if not isinstance(address, Future):
            return address
        value, error = address._wait()
        if error:
            raise error
        return str(value)

    def learn(self, rank: int, gateway: int) -> None:
        self._gateways[rank] = gateway

    def launcher(self, rank: int) -> Launcher:
        return self.link(rank) or process().local

    def link(self, rank: int) -> WorkerLink | None:
        """None for the program's first machine, as seen from there."""
        runtime, address = process(), self.address(rank)
        if address is None and runtime.node.gateway == runtime.controller:
            return None
        with _lock:
            link = self._links.get(rank)
            if link is None or link.runtime is not runtime:
                link = self._links[rank] = self._open(runtime, rank, address)
                weakref.finalize(self, link.release).atexit = False
            return link

    def _open(self, runtime: Process, rank: int, address: str | None) -> WorkerLink:
        # Most programs use one machine, and their procs should not pay for these imports.
        from danaus.actor._dialers import Dialer, GatewayDialer, TcpDialer, UnixDialer
        from danaus.actor._worker_link import WorkerLink

        trust = self._trust
        if runtime.node.gateway != self._origin:
            trust = trust._replace(key_file=None)
        dialer: Dialer
        if address is None:
            dialer = GatewayDialer(runtime, runtime.controller, is_worker=False)
        elif isinstance(place := parse(address), UnixAddress):
            dialer = UnixDialer(runtime, place.path)
        elif rank in self._gateways and not runtime.node.fate(self._gateways[rank], 0):
            dialer = GatewayDialer(runtime, self._gateways[rank], is_worker=True)
        else:
            if trust.everyone:
                trust_everyone()
            dialer = TcpDialer(runtime, place.dial, trust)
        name = f"the worker at {address}" if address else "the controller's host"
        link = WorkerLink(runtime, name, dialer)
        link.open(rank in self._gateways or address is None, self._losses.get(rank))
        return link

    def __reduce__(self) -> tuple[Any, ...]:
        if not any(self.addresses):
            return local_attachment, ()
        gateways, losses = dict(self._gateways), dict(self._losses)
        for rank, link in list(self._links.items()):
            if link.lost.text:
                losses[rank] = link.lost.text
            elif link.connected._outcome:
                gateways[rank] = link.dialer.gateway
        addresses = [self.address(rank) for rank in range(len(self.addresses))]
        return _load, (self._token, addresses, self._trust, self._origin, gateways, losses)


def _load(
    token: bytes,
    addresses: list[str],
    trust: Trust,
    origin: int,
    gateways: dict[int, int],
    losses: dict[int, str],
) -> Attachment:
    with _lock:
        attachment = _by_token.get(token) or Attachment(addresses, trust, origin, token)
        attachment._gateways = gateways | attachment._gateways
        attachment._losses = losses | attachment._losses
        return attachment


_local = Attachment([None], Trust())


def local_attachment() -> Attachment:
    return _local


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
