"""Torch's `Work`, for operations that are finished by a Python function."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.futures import Future

_T = TypeVar("_T")


def complete(future: Future[_T], outcome: Callable[[], _T]) -> None:
    """Gives `future` what `outcome` returns or raises."""
    try:
        result = outcome()
    except Exception as error:
        future.set_exception(error)  # type: ignore[arg-type]
    else:
        future.set_result(result)


def completed(result: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(result)
    return future


class Work(dist.Work):
    """Work whose `finish` waits for it and puts `result` in place. It runs until it succeeds.

    `done` says whether `finish` would return without waiting.
    """

    def __init__(
        self,
        result: Any,
        finish: Callable[[], object] = lambda: None,
        done: Callable[[], bool] = lambda: True,
    ) -> None:
        super().__init__()
        self._result = result
        self._finish = finish
        self._done = done
        self._finishing = threading.Lock()
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._done():
            ended = threading.Event()
            self.get_future().add_done_callback(lambda _: ended.set())
            if not ended.wait(timeout.total_seconds()):
                raise TimeoutError(f"the collective did not complete within {timeout}")
        self.result()
        return True

    def result(self) -> Any:
        with self._finishing:
            self._finish()
            self._finish = lambda: None
        return self._result

    def get_future(self) -> Future[Any]:
        if self._future is None:
            self._future = Future()
            if self._done():
                complete(self._future, self.result)
            else:
                arguments = self._future, self.result
                threading.Thread(target=complete, args=arguments, daemon=True).start()
        return self._future

    def is_completed(self) -> bool:
        """Raises if the work has failed."""
        return self._done() and self.wait()

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()
