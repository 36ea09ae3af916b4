"""The steps that run the user's code in a proc: a remote function, or an actor's method."""

from __future__ import annotations

import pickle
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from danaus import _actor
from danaus.actor import SupervisionError, context
from danaus.actor._errors import format_traceback, one_line
from danaus.tensors._errors import RemoteException
from danaus.tensors._kernels import private_copy
from danaus.tensors._lane import Lane, Spoiled, Step, finish_kernels, spoil
from danaus.tensors._packing import Outline, Packed, unpack
from danaus.tensors._peers import Meeting, meetings
from danaus.tensors._specs import Observer, Result, Spec

# After this long without its actor, a lane makes sure that the actor is still there (M2).
_KNOCK_SECONDS = 0.25


class Signature(NamedTuple):
    """What a function returns, and which of its tensors it writes to."""

    outline: Outline[torch.Tensor]
    results: tuple[Result, ...]
    writes: tuple[int, ...]

    @staticmethod
    def observe(inputs: Sequence[torch.Tensor], call: Callable[[], Any]) -> Signature:
        observer = Observer(inputs)
        outline, tensors = Outline.of(call(), torch.Tensor, merge=False)
        return Signature(outline, observer.results(tensors), observer.written())


def _as_promised(value: Any, specs: Sequence[Spec]) -> list[torch.Tensor]:
    if not specs:
        return []
    _, tensors = Outline.of(value, torch.Tensor, merge=False)
    if len(tensors) != len(specs):
        raise TypeError(f"it returned {len(tensors)} tensors, but propagate gave {len(specs)}")
    for index, (found, spec) in enumerate(zip(map(Spec.of, tensors), specs, strict=True)):
        if (found.shape, found.dtype, found.device) != (spec.shape, spec.dtype, spec.device):
            raise TypeError(f"its tensor {index} is {found}, but propagate gave {spec}")
    # A tensor that was made for inference could not be written to later.
    with torch.inference_mode(False):
        plain = [t.clone() if t.is_inference() else t.detach() for t in tensors]
        return [spec.arrange(tensor) for tensor, spec in zip(plain, specs, strict=True)]


@contextmanager
def _lending(lane: Lane, inputs: list[Any]) -> Iterator[list[Any]]:
    """Gives views that the user's code may reshape. A failure spoils those that it wrote to."""
    views = [each.detach() if isinstance(each, torch.Tensor) else each for each in inputs]
    versions = [(each, each._version) for each in views if isinstance(each, torch.Tensor)]
    try:
        yield views
    except BaseException as error:
        failure = lane.blame(error)
    else:
        return
    for tensor, version in versions:
        if tensor._version != version:
            spoil(tensor, failure)
    raise Spoiled(failure)


def _call(packed: Packed, tensors: Sequence[torch.Tensor]) -> Any:
    (args, kwargs), function = unpack(packed, tensors)
    if isinstance(function, str):
        function = pkgutil.resolve_name(function)
    return function(*args, **kwargs)


@dataclass
class Function(Step):
    """Its extra is the function and its arguments. Without `specs`, the output is any value."""

    specs: tuple[Spec, ...] | None
    writes: tuple[int, ...] = ()

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        with _lending(lane, inputs) as views:
            value = _call(extra, views)
            return (value,) if self.specs is None else _as_promised(value, self.specs)


@dataclass
class TryFunction(Step):
    """Answers with a function's signature, from a call on copies, or on zeros if none exist."""

    specs: tuple[Spec, ...]
    takes_failures = True

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        given = zip(inputs or [None] * len(self.specs), self.specs, strict=True)
        own = [private_copy(t) if isinstance(t, torch.Tensor) else s.zeros() for t, s in given]
        return (Signature.observe(own, lambda: _call(extra, own)),)


class Door(NamedTuple):
    """Where a message with an escort goes: an actor's port, and a header that names a method."""

    port: int
    header: bytes

    @staticmethod
    def to(port: int, method: str, layout: Any, explicit_port: bool = False) -> Door:
        return Door(port, pickle.dumps((method, layout, explicit_port, True)))


class Knock:
    """An escort that calls nothing. It fails, as any call does, once the actor has ended."""

    def call(self, method: Callable[..., Any], leading: tuple[Any, ...]) -> None:
        pass

    async def call_async(self, method: Callable[..., Any], leading: tuple[Any, ...]) -> None:
        pass


@dataclass
class Visit(Step):
    """Lends its inputs to an actor for the length of one message. Its extra is the ticket."""

    engine: int
    title: str
    door: Door
    has_caller: bool
    writes: tuple[int, ...] = ()
    takes_failures = True

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        meeting = meetings(self.engine).arrive(extra)
        try:
            with _lending(lane, inputs) as views:
                finish_kernels()
                meeting.inputs.complete(views)
                return self._await_actor(meeting)
        except Spoiled:
            # A caller is told by the actor, and needs no line in the log.
            if self.has_caller:
                return ()
            raise
        finally:
            meetings(self.engine).leave(extra)

    def _await_actor(self, meeting: Meeting) -> list[Any]:
        sender = context().actor_instance._port
        route = _actor.Route((sender.node.id,), *self.door)
        knock = None
        while not meeting.outputs._is_ready(_KNOCK_SECONDS):
            if knock is None:
                knock = route.call(sender, ((Knock(),), {}))
            if knock.wait(0):
                if (failure := knock.failure()) and not meeting.outputs._is_ready(0):
                    cause = failure[1][1].decode(errors="replace")
                    raise SupervisionError(f"{self.title} failed: the actor ended: {cause}")
                knock = None
        outputs, error = meeting.outputs._wait()
        if error:
            raise error
        return list(outputs)


@dataclass
class CallOff(Step):
    """Stands in for a visit whose message may not come. If it does, it fails."""

    engine: int

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        error = SupervisionError("the call was given up, since another of its actors had ended")
        meetings(self.engine).arrive(extra).inputs.complete(None, error)
        return ()


@dataclass
class Escort:
    """Travels to an actor in place of the arguments, and gets their tensors from the lane.

    With `specs`, the results and any failure go to the lane instead of to a caller.
    """

    engine: int
    ticket: int
    packed: Packed
    specs: tuple[Spec, ...] | None = None

    def construct(self) -> Any:
        """Makes an actor, whose class comes ahead of the arguments."""
        made = []
        self.call(lambda cls, /, *args, **kwargs: made.append(cls(*args, **kwargs)), ())
        return made[0]

    def call(self, method: Callable[..., Any], leading: tuple[Any, ...]) -> Any:
        with self._attending() as (meeting, values):
            args, kwargs = self._arguments(*meeting.inputs._wait())
            values.append(method(*leading, *args, **kwargs))
        return values[0] if self.specs is None else None

    async def call_async(self, method: Callable[..., Any], leading: tuple[Any, ...]) -> Any:
        with self._attending() as (meeting, values):
            args, kwargs = self._arguments(await meeting.inputs, None)
            values.append(await method(*leading, *args, **kwargs))
        return values[0] if self.specs is None else None

    def _arguments(self, inputs: list[Any], error: Exception | None) -> Any:
        if error:
            raise error
        for value in inputs:
            if isinstance(value, RemoteException):
                raise Spoiled(value) if self.specs is not None else RemoteException(*value.args)
        return unpack(self.packed, inputs)

    @contextmanager
    def _attending(self) -> Iterator[tuple[Meeting, list[Any]]]:
        meeting = meetings(self.engine).arrive(self.ticket)
        values: list[Any] = []
        try:
            yield meeting, values
            if self.specs is None:
                values[0] = _detached_from_lane(values[0], meeting)
            outputs = _as_promised(values[0], self.specs or ())
            finish_kernels()
        except Exception as error:
            meeting.outputs.complete(None, error if self.specs is not None else _copy_of(error))
            if self.specs is None:
                raise
        except BaseException as error:
            meeting.outputs.complete(None, _copy_of(error))
            raise
        else:
            meeting.outputs.complete(outputs)


def _copy_of(error: BaseException) -> Exception:
    """For the lane, while the actor's thread goes on to raise the error itself."""
    return RuntimeError(f"the actor raised {one_line(error)}\n{format_traceback(error)}")


def _detached_from_lane(value: Any, meeting: Meeting) -> Any:
    """A reply is pickled after the lane has gone on, and may have written to what it lent."""
    lent = {tensor.untyped_storage()._cdata for tensor in meeting.inputs._wait()[0]}
    try:
        outline, tensors = Outline.of(value, torch.Tensor)
    except Exception:
        return value  # If there is a caller, the reply fails alike.
    shared = [t.layout == torch.strided and t.untyped_storage()._cdata in lent for t in tensors]
    if not any(shared):
        return value
    pairs = zip(tensors, shared, strict=True)
    return outline.fill(t.detach().clone() if is_lent else t for t, is_lent in pairs)
