"""Where tensors live, and the controller's accounts of them: who may use them, and until when."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from danaus.actor import ProcMesh
from danaus.mesh import Shape
from danaus.tensors._engine import Engine, Entry, Target, engine_for
from danaus.tensors._errors import call_site, misuse
from danaus.tensors._lane import ANSWER, Operation
from danaus.tensors._specs import Spec

if TYPE_CHECKING:
    from danaus.tensors._streams import Borrow, Stream


class Place(Target):
    """A stream on a mesh. Equal places are one object, so that checking one is cheap."""

    def __init__(self, engine: Engine, mesh: ProcMesh, stream: Stream) -> None:
        super().__init__(engine, mesh._shape._ranks, stream._number)
        self.mesh = mesh
        self.stream = stream

    def has_mesh_of(self, other: Place) -> bool:
        return self.engine is other.engine and self.mesh._shape == other.mesh._shape

    def on(self, stream: Stream) -> Place:
        return self if stream is self.stream else place_of(self.mesh, stream, self.engine)

    def only(self, ranks: Sequence[int]) -> Target:
        return Target(self.engine, tuple(ranks), self.stream_number)

    def describe_mesh(self) -> str:
        return f"{self.mesh} at rank {self.ranks[0]}"


_places: weakref.WeakValueDictionary[tuple[int, Shape, int], Place] = weakref.WeakValueDictionary()


def place_of(mesh: ProcMesh, stream: Stream, engine: Engine | None = None) -> Place:
    engine = engine or engine_for(mesh)
    key = (engine.id, mesh._shape, stream._number)
    return _places.get(key) or _places.setdefault(key, Place(engine, mesh, stream))


class Layout:
    """A spec that is compared by identity, which makes it a cheap key."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.is_lazy = spec.conjugate or spec.negative


_layouts: weakref.WeakValueDictionary[Spec, Layout] = weakref.WeakValueDictionary()


def layout_of(spec: Spec) -> Layout:
    return _layouts.get(spec) or _layouts.setdefault(spec, Layout(spec))


class Memory:
    """One storage on each proc of a place, which all its views share."""

    # Whether nothing may touch it, because it is dropped or lent for writing.
    is_barred = False
    dropped: str | None = None
    readers = 0
    is_read_only = False
    # A scalar's value, while it follows from constants alone, as an optimizer's step does.
    constant: torch.Tensor | None = None

    def __init__(self, place: Place) -> None:
        self.place = place
        self.numbers: set[int] = set()

    def check_readable(self) -> None:
        if self.dropped:
            raise misuse("DROPPED", f"the tensor {self.dropped}")
        if self.is_barred:
            raise misuse("BORROWED", "the tensor is lent to another stream, for writing")

    def check_writable(self) -> None:
        self.check_readable()
        if self.is_read_only:
            raise misuse("BORROWED", "the tensor was borrowed without mutable=True")
        if self.readers:
            raise misuse("BORROWED", "the tensor cannot change while another stream borrows it")

    def drop(self, reason: str) -> None:
        self.is_barred, self.dropped = True, reason
        for number in list(self.numbers):
            self.free(number)

    def free(self, number: int) -> None:
        """Safe in a finalizer."""
        self.numbers.discard(number)
        engine = self.place.engine
        engine.pending.append((self.place, number))
        if not engine.is_armed:
            engine.arm()


_numbers = itertools.count(ANSWER + 1)


class Handle:
    """A tensor on the procs, which they free when this goes.

    It is apart from the torch object, which autograd may keep after Python has let go of it.
    """

    __slots__ = ("layout", "memory", "number")

    def __init__(self, layout: Layout, memory: Memory) -> None:
        self.layout = layout
        self.memory = memory
        self.number = next(_numbers)
        memory.numbers.add(self.number)

    def move_to(self, memory: Memory) -> None:
        self.memory.numbers.discard(self.number)
        self.memory = memory
        memory.numbers.add(self.number)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle cannot be copied, since each copy would free the tensor")

    def __del__(self) -> None:
        self.memory.free(self.number)


class Tape:
    """Takes the instructions that `compile` records, in place of the engines."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.made: dict[int, Handle] = {}
        self.read: dict[int, Handle] = {}
        self.written: set[Memory] = set()
        self.borrows: set[Borrow] = set()
        self.seeds = itertools.count()

    def require_own(self, handle: Handle, action: str) -> None:
        if handle.number not in self.made:
            raise RuntimeError(f"a compiled function cannot {action} a tensor that it did not make")


tape: ContextVar[Tape | None] = ContextVar("danaus.tensors.tape", default=None)


def refuse_on_tape(action: str) -> None:
    if tape.get() is not None:
        raise RuntimeError(f"a compiled function cannot {action}: a replay runs no Python")


def entry(
    target: Target,
    recipe: bytes,
    inputs: Sequence[Handle],
    outputs: Sequence[Handle],
    extra: Any = None,
) -> Entry:
    reads, makes = [each.number for each in inputs], [each.number for each in outputs]
    if (recording := tape.get()) is not None:
        recording.read.update(zip(reads, inputs, strict=True))
        recording.made.update(zip(makes, outputs, strict=True))
    return target, (recipe, call_site(), reads, makes, extra)


def issue(*entries: Entry) -> None:
    """They are for one engine, and may wait for each other: it queues all at once, or none."""
    if (recording := tape.get()) is not None:
        recording.entries += entries
        return
    engine = entries[0][0].engine
    engine.pending += entries
    if not engine.is_armed:
        engine.arm()
    if len(engine.pending) >= engine.room:
        engine.keep_pace()


def question(recipe: bytes, inputs: Sequence[Handle], extra: Any = None) -> Operation:
    return recipe, call_site(), [each.number for each in inputs], (ANSWER,), extra


def claim_for_writing(memories: Sequence[Memory]) -> None:
    for memory in memories:
        memory.check_writable()
    if (recording := tape.get()) is not None:
        recording.written.update(memories)
    for memory in memories:
        memory.constant = None


class Ambient(NamedTuple):
    """The active stream and, if a mesh is active, the place that the two make."""

    stream: Stream
    place: Place | None


def in_backward() -> bool:
    """Autograd's operations run on the streams of their tensors, whichever is active."""
    return torch._C._current_graph_task_id() != -1


def check_place(handles: Sequence[Handle], place: Place) -> None:
    for handle in handles:
        memory = handle.memory
        if memory.place is place and not memory.is_barred:
            continue
        memory.check_readable()
        if not memory.place.has_mesh_of(place):
            raise misuse(
                "WRONG_MESH",
                f"a tensor on {memory.place.describe_mesh()} is used with one on "
                f"{place.describe_mesh()}: move one of them with to_mesh",
            )
        check_stream(memory, place.stream)


def check_stream(memory: Memory, stream: Stream) -> None:
    if memory.place.stream is not stream:
        raise misuse(
            "WRONG_STREAM",
            f"a tensor of {memory.place.stream} is used on {stream}: borrow it first",
        )
