"""This process's windows and transfers, which start on first use.

The C runtime moves the bytes. A thread for each only lets go of memory, and wakes coroutines.
"""

import atexit
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from danaus import _rdma
from danaus.actor import _wakeups
from danaus.actor._future import ChoosePort, Future
from danaus.rdma._memory import Memory


class Lender:
    """Keeps the memory of each window alive until it is dropped."""

    def __init__(self) -> None:
        self._windows = _rdma.Windows()
        self._lent: dict[int, Memory] = {}
        self.locate = self._windows.locate
        self.close = self._windows.close
        threading.Thread(target=self._reap, name="danaus-lender", daemon=True).start()

    def lend(self, memory: Memory, verbs: bool) -> int:
        window = self._windows.expose(memory.address, memory.size, memory.writable, verbs)
        self._lent[window] = memory
        return window

    def drop(self, window: int) -> None:
        self._windows.drop(window)
        self._lent.pop(window, None)

    def _reap(self) -> None:
        for window in iter(self._windows.next_dropped, None):
            self._lent.pop(window, None)


class Transfer(Future[None]):
    __slots__ = ()

    def __init__(self, batch: _rdma.Batch) -> None:
        self._outcome = None
        self._source = batch

    def _is_ready(self, timeout: float) -> bool:
        return bool(self._source.wait(timeout))

    def _read(self) -> None:
        self._source.result()

    def _watch(self, choose_port: ChoosePort) -> None:
        if self._source.wait(0):
            _wakeups.wake(id(self._source))

    def _describe(self) -> str:
        return "the transfer"


def _start_courier() -> _rdma.Courier:
    started = _rdma.Courier()

    def reap() -> None:
        for batch in iter(started.next_finished, None):
            _wakeups.wake(id(batch))

    threading.Thread(target=reap, name="danaus-transfers", daemon=True).start()
    return started


class _Closable(Protocol):
    @property
    def close(self) -> Callable[[], Any]: ...


S = TypeVar("S", bound=_Closable)


class _OnePerProcess(Generic[S]):
    def __init__(self, start: Callable[[], S]) -> None:
        self._start = start
        self.started: S | None
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        # No thread may touch memory while the interpreter frees it.
        atexit.register(self._close)

    def __call__(self) -> S:
        with self._lock:
            if self.started is None:
                self.started = self._start()
            return self.started

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self.started = None

    def _close(self) -> None:
        if self.started is not None:
            self.started.close()


lender = _OnePerProcess(Lender)
courier = _OnePerProcess(_start_courier)
