"""A stream, as a proc sees it: a thread that runs instructions in order.

An instruction is the number of a tensor to free, or a tuple: a recipe, the controller's stack, the
numbers of its inputs and of its outputs, and whatever varies from one use of the recipe to the
next. A recipe is a pickled `Step`. A batch carries each recipe once and a lane caches them by
their bytes, so the two sides need not agree on what is cached.

What could not be computed is a `RemoteException` in place of a tensor.
"""

from __future__ import annotations

import logging
import pickle
import threading
import weakref
from collections.abc import Iterable, Sequence
from itertools import repeat
from queue import Empty, SimpleQueue
from typing import Any

import torch

from danaus.actor import Port
from danaus.errors import ClosedError, DanausError
from danaus.tensors._errors import RemoteException, Site
from danaus.tensors._peers import Outbox, Peers

Operation = tuple[bytes, Site, Sequence[int], Sequence[int], Any]
Instruction = Operation | int

# The number of the output that answers a question. No tensor has it.
ANSWER = 0

_CACHE_BYTES = 1 << 23
# How often an idle lane lets go of the copies that it has sent.
_SWEEP_SECONDS = 0.05

# The failures of writes, by the id of the storage, so that they spoil every view of it.
_spoiled: dict[int, RemoteException] = {}


class Step:
    """One kind of instruction, with all that is the same in each use."""

    # The inputs that a failure spoils.
    writes: tuple[int, ...] = ()
    # Whether it runs even with failures for inputs, because someone waits for it.
    takes_failures = False

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        raise NotImplementedError

    def recipe(self) -> bytes:
        return pickle.dumps(self, 5)


class Spoiled(Exception):
    """Ends a step with a failure that already has its account."""

    def __init__(self, failure: RemoteException) -> None:
        self.failure = failure


def spoil(value: object, failure: RemoteException) -> None:
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        if _spoiled.setdefault(id(storage), failure) is failure:
            weakref.finalize(storage, _spoiled.pop, id(storage), None)


def _unless_spoiled(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _spoiled.get(id(value.untyped_storage()), value)
    return value


def finish_kernels() -> None:
    """Called before a tensor passes to another thread, which has another CUDA stream."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


class Lane:
    def __init__(self, stream: int, peers: Peers) -> None:
        self.stream = stream
        self.peers = peers
        self.outbox = Outbox()
        self.site: Site = ()
        # Mixed into seeds, so that each replay of a recording draws other numbers.
        self.salt = 0
        self._values: dict[int, Any] = {}
        self._steps: dict[bytes, Step] = {}
        self._cached_bytes = 0
        self._jobs: SimpleQueue[tuple[bytes, Port[Any], bool] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"stream {stream}", daemon=True)
        self._thread.start()

    def submit(self, batch: bytes, port: Port[Any], is_question: bool) -> None:
        """`port` is told when the batch has run. A question's one output is sent there."""
        self._jobs.put((batch, port, is_question))

    def close(self) -> None:
        self._jobs.put(None)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def blame(self, error: BaseException) -> RemoteException:
        if isinstance(error, Spoiled):
            return error.failure
        return RemoteException._of(error, self.peers.rank, self.site)

    def _serve(self) -> None:
        if self.stream and torch.cuda.is_available():
            torch.cuda.set_stream(torch.cuda.Stream())
        while self._serve_one():
            self.outbox.sweep()
        self.outbox.drain()
        self._values.clear()

    def _serve_one(self) -> bool:
        try:
            job = self._jobs.get(timeout=_SWEEP_SECONDS if self.outbox else None)
        except Empty:
            return True
        if job is None:
            return False
        batch, port, is_question = job
        self.execute(pickle.loads(batch), self._values)
        try:
            self._reply(port, self._values.pop(ANSWER) if is_question else None)
        except ClosedError:
            return False  # The process is ending.
        except DanausError as error:
            logging.getLogger("danaus").error("an answer was lost: %s", error)
        return True

    def _reply(self, port: Port[Any], answer: Any) -> None:
        if type(answer) is not RemoteException:
            try:
                return port.send(answer)
            except Exception as error:
                answer = self.blame(error)
        port.exception(answer)

    def execute(self, instructions: Iterable[Instruction], values: dict[int, Any]) -> None:
        for instruction in instructions:
            if isinstance(instruction, int):
                values.pop(instruction, None)
            else:
                values.update(zip(instruction[3], self._perform(instruction, values), strict=False))

    def _perform(self, operation: Operation, values: dict[int, Any]) -> Iterable[Any]:
        recipe, self.site, numbers, outputs, extra = operation
        step = None
        try:
            step = self._steps.get(recipe) or self._load(recipe)
            inputs = [values[number] for number in numbers]
            if _spoiled:
                inputs = list(map(_unless_spoiled, inputs))
            if not step.takes_failures:
                for value in inputs:
                    if type(value) is RemoteException:
                        raise Spoiled(value)
            return step.run(self, inputs, extra)
        except BaseException as error:
            failure = self.blame(error)
        writes = step.writes if step else ()
        for index in writes:
            spoil(values.get(numbers[index]), failure)
        if not (outputs or writes):
            logging.getLogger("danaus").error("%s\nNo tensor depends on it.", failure)
        return repeat(failure)

    def _load(self, recipe: bytes) -> Step:
        self._cached_bytes += len(recipe)
        if self._cached_bytes > _CACHE_BYTES:
            self._steps.clear()
            self._cached_bytes = len(recipe)
        step: Step = pickle.loads(recipe)
        self._steps[recipe] = step
        return step
