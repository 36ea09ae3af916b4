"""Buffers, and batches of transfers."""

from __future__ import annotations

import os
import warnings
from typing import Any, NamedTuple, NoReturn, Self

from danaus import _rdma
from danaus.actor import _context
from danaus.actor._future import Future, completed
from danaus.errors import DanausError
from danaus.rdma import _probe
from danaus.rdma._memory import Data, Memory, memory_of
from danaus.rdma._service import Transfer, courier, lender

_TIMEOUT = 60

_warned_of_tcp = False


def _choose_backend() -> _probe.Backend:
    global _warned_of_tcp
    backend = _probe.get_rdma_backend()
    if backend == "none":
        raise DanausError(
            f"RDMA cannot be used ({_probe.why_not_ibverbs()}), and rdma_allow_tcp_fallback is off"
        )
    if backend == "tcp" and not _warned_of_tcp:
        _warned_of_tcp = True
        message = f"transfers between hosts will use TCP: {_probe.why_not_ibverbs()}"
        warnings.warn(message, _probe.RDMATcpFallbackWarning, stacklevel=3)
    return backend


def _name_of_caller() -> str:
    context = _context.current.get(None) or _context.root
    return str(context.actor_instance.actor_id) if context else f"process {os.getpid()}"


def _same_owner(address: str, other: str) -> bool:
    return address.rpartition("/")[0] == other.rpartition("/")[0]


class RDMABuffer:
    """A handle to memory that any process may read and write, without its owner's help.

    `data` is a contiguous tensor or memoryview of one dimension. It is not copied, and stays alive
    until `drop` or the end of this process. Do not resize a tensor's storage meanwhile. The handle
    is small, and can be sent in any message.
    """

    def __init__(self, data: Data) -> None:
        memory = memory_of(data)
        self._backend = _choose_backend()
        memory.settle()
        self._owner = _name_of_caller()
        self._size = memory.size
        self._address = lender().locate()
        self._window = lender().lend(memory, self._backend == "ibverbs")

    def __getstate__(self) -> dict[str, Any]:
        # The program may have come to span hosts since the buffer was made.
        if self._is_ours():
            self._address = lender().locate()
        return vars(self)

    def __repr__(self) -> str:
        return f"RDMABuffer({self._size} bytes of {self._owner})"

    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def owner(self) -> str:
        """The id of the actor that made it."""
        return self._owner

    @property
    def backend(self) -> str:
        """The owner's path to other hosts: `ibverbs` or `tcp`."""
        return self._backend

    def read_into(self, dst: Data, *, timeout: float = _TIMEOUT) -> Future[None]:
        """Starts to copy the whole buffer into the front of `dst`.

        The future raises `ClosedError` if the buffer is dropped, `PeerError` if its owner is dead
        or out of reach, and `TimeoutError`. If that happens on the way, `dst` is undefined.
        """
        return _submit([_read(dst, self)], timeout)

    def write_from(self, src: Data, *, timeout: float = _TIMEOUT) -> Future[None]:
        """Starts to copy all of `src` into the front of the buffer. It fails as a read does."""
        return _submit([_write(self, src)], timeout)

    def drop(self) -> Future[None]:
        """Releases the memory. Transfers through any copy of the handle then fail.

        It waits for no transfer, and may be repeated.
        """
        if self._is_ours():
            lender().drop(self._window)
            return completed(None)
        errand = (self._address, self._window, False, 0, 0)
        return Transfer(courier().submit([errand], 0, _TIMEOUT, None))

    def _is_ours(self) -> bool:
        return lender.started is not None and _same_owner(lender().locate(), self._address)


class _Move(NamedTuple):
    buffer: RDMABuffer
    writing: bool
    memory: Memory
    size: int


def _checked(buffer: RDMABuffer) -> RDMABuffer:
    if not isinstance(buffer, RDMABuffer):
        raise TypeError(f"the remote side must be an RDMABuffer, not {type(buffer).__name__}")
    return buffer


def _read(dst: Data, buffer: RDMABuffer) -> _Move:
    size, memory = _checked(buffer).size(), memory_of(dst)
    if memory.size < size:
        raise ValueError(f"a buffer of {size} bytes does not fit into {memory.size}")
    if not memory.writable:
        raise ValueError("the destination is read-only")
    return _Move(buffer, False, memory, size)


def _write(buffer: RDMABuffer, src: Data) -> _Move:
    size, memory = _checked(buffer).size(), memory_of(src)
    if memory.size > size:
        raise ValueError(f"{memory.size} bytes do not fit into a buffer of {size}")
    return _Move(buffer, True, memory, memory.size)


def _is_staged(move: _Move) -> bool:
    if move.memory.gpu is None or _rdma.is_local(move.buffer._address):
        return False
    return move.buffer.backend != "ibverbs" or _probe.get_rdma_backend() != "ibverbs"


def _submit(moves: list[_Move], timeout: float) -> Future[None]:
    errands = []
    for move in moves:
        buffer, writing, memory, size = move
        memory.settle()
        if _is_staged(move):
            kind = _probe.RDMAWriteTransferWarning if writing else _probe.RDMAReadTransferWarning
            warnings.warn("without RDMA, GPU memory passes through the host's", kind, stacklevel=3)
        errands.append((buffer._address, buffer._window, writing, memory.address, size))
    return Transfer(courier().submit(errands, _probe.allowed_paths(), timeout, moves))


class RDMAAction:
    """A batch of transfers, which run side by side. Overlaps among them are not detected."""

    def __init__(self) -> None:
        self._moves: list[_Move] = []

    def read_remote(self, dst: Data, src_buffer: RDMABuffer) -> Self:
        """Adds what `src_buffer.read_into(dst)` does."""
        self._moves.append(_read(dst, src_buffer))
        return self

    def write_remote(self, dst_buffer: RDMABuffer, src: Data) -> Self:
        """Adds what `dst_buffer.write_from(src)` does."""
        self._moves.append(_write(dst_buffer, src))
        return self

    def fetch_add(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("RDMA atomics are not offered")

    def compare_and_swap(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("RDMA atomics are not offered")

    def submit(self, *, timeout: float = _TIMEOUT) -> Future[None]:
        """Starts them all. The future ends when each has, and fails if any did. May be repeated."""
        return _submit(list(self._moves), timeout)
