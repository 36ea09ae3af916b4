"""Recording a function's instructions once, and replaying them as one."""

from __future__ import annotations

import functools
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from danaus.tensors._dispatch import draw_seed
from danaus.tensors._engine import Engine, Entry, Target, partition
from danaus.tensors._errors import misuse
from danaus.tensors._lane import Instruction, Lane, Step
from danaus.tensors._packing import Outline, pack
from danaus.tensors._places import (
    Handle,
    Memory,
    Place,
    Tape,
    claim_for_writing,
    entry,
    issue,
    tape,
)
from danaus.tensors._streams import ambient
from danaus.tensors._tensor import Tensor, local_tensor, refuse_gradients, wrap

P = ParamSpec("P")
R = TypeVar("R")

_MAX_RECORDINGS = 64


@dataclass
class Replay(Step):
    """Runs instructions whose tensors have numbers of their own. Its extra is a seed."""

    body: list[Instruction]
    given: list[int]
    kept: list[int]
    takes_failures = True

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        values = dict(zip(self.given, inputs, strict=True))
        lane.salt = extra
        lane.execute(self.body, values)
        lane.salt = 0
        return [values[number] for number in self.kept]


def _replay_of(instructions: list[Instruction], results: set[int]) -> Replay:
    """Frees each tensor after its last use."""
    body: list[Instruction] = []
    needed, kept = set(results), []
    made: set[int] = set()
    used: set[int] = set()
    for instruction in reversed(instructions):
        assert not isinstance(instruction, int)
        _, _, inputs, outputs, _ = instruction
        body += [*({*inputs, *outputs} - needed), instruction]
        needed.update(inputs)
        used.update(inputs)
        made.update(outputs)
        kept += [number for number in outputs if number in results]
    return Replay(body[::-1], sorted(used - made), kept)


class _Part(NamedTuple):
    """What some procs replay on one stream."""

    target: Target
    recipe: bytes
    given: list[int]
    kept: list[int]

    def entry(self, handles: dict[int, Handle], seed: int) -> Entry:
        inputs, outputs = [handles[n] for n in self.given], [handles[n] for n in self.kept]
        return entry(self.target, self.recipe, inputs, outputs, seed)


class _Recording:
    def __init__(self, call: Callable[[list[Tensor]], Any], arguments: list[Tensor]) -> None:
        # The function gets stand-ins, or an argument could not be told from a captured tensor.
        memories = {t._handle.memory: Memory(t._handle.memory.place) for t in arguments}
        self._formals = [Handle(t._handle.layout, memories[t._handle.memory]) for t in arguments]
        recorded = Tape()
        token = tape.set(recorded)
        try:
            value = call([wrap(handle) for handle in self._formals])
            if recorded.borrows:
                raise misuse("BORROWED", "a compiled function must end the borrows that it begins")
            self._keep(recorded, value)
        finally:
            tape.reset(token)
            _discard(recorded, self._formals)

    def _keep(self, recorded: Tape, value: Any) -> None:
        self._outline, tensors = Outline.of(value, Tensor)
        handles = [tensor._handle for tensor in tensors]
        for handle in handles:
            handle.memory.check_readable()
        self._results = [(each.number, each.layout, each.memory) for each in handles]
        self._arguments = [(each.number, each.memory) for each in self._formals]
        own = recorded.made.keys() | {number for number, _ in self._arguments}
        met = {**recorded.read, **{handle.number: handle for handle in handles}}
        self._captured = {number: handle for number, handle in met.items() if number not in own}
        self._layouts = [handle.layout for handle in self._captured.values()]
        # What it returns without having made it is given back as it came.
        self._returned = {t._handle.number: t for t in tensors if t._handle.number not in own}
        self._written = recorded.written
        self._is_random = next(recorded.seeds) > 0

        by_engine: dict[Engine, list[Entry]] = defaultdict(list)
        for target, instruction in recorded.entries:
            by_engine[target.engine].append((target, instruction))
        results = {number for number, _, _ in self._results}
        self._parts: dict[Engine, list[_Part]] = defaultdict(list)
        for engine, entries in by_engine.items():
            for (ranks, stream), instructions in partition(entries).items():
                step = _replay_of(instructions, results)
                target = Target(engine, ranks, stream)
                self._parts[engine].append(_Part(target, step.recipe(), step.given, step.kept))
        # A stream's number is its own only while it lives.
        self._targets = {target for target, _ in recorded.entries}
        self.trace = self._trace(recorded)

    def _trace(self, recorded: Tape) -> list[tuple[Any, Sequence[str]]]:
        """Each instruction, in terms that are equal between equal recordings, and its stack."""
        own = [*(number for number, _ in self._arguments), *recorded.made]
        names = {number: -index for index, number in enumerate(own)}
        trace: list[tuple[Any, Sequence[str]]] = []
        for target, instruction in recorded.entries:
            assert not isinstance(instruction, int)
            recipe, site, inputs, _, extra = instruction
            where = (target.engine, target.ranks, target.stream_number)
            step = (where, pickle.loads(recipe), [names.get(n, n) for n in inputs], repr(extra))
            trace.append((step, site))
        results = [names.get(number, number) for number, _, _ in self._results]
        return [*trace, ((results, self._outline._data), ("  its return value\n",))]

    def is_stale(self) -> bool:
        """Whether a captured tensor has changed its shape in place."""
        return self._layouts != [handle.layout for handle in self._captured.values()]

    def replay(self, arguments: list[Tensor]) -> Any:
        handles, tensors = dict(self._captured), dict(self._returned)
        memories = {handle.memory: handle.memory for handle in handles.values()}
        for (number, memory), tensor in zip(self._arguments, arguments, strict=True):
            handles[number], tensors[number] = tensor._handle, tensor
            memories[memory] = tensor._handle.memory
        for memory in memories.values():
            memory.check_readable()
        claim_for_writing([memories[each] for each in self._written if each in memories])
        for memory in memories.values():
            memory.constant = None
        for number, layout, memory in self._results:
            if number not in tensors:
                actual = memories.setdefault(memory, Memory(memory.place))
                handles[number] = Handle(layout, actual)
                tensors[number] = wrap(handles[number])

        seed = draw_seed() if self._is_random else 0
        for parts in self._parts.values():
            issue(*(part.entry(handles, seed) for part in parts))
        return self._outline.fill([tensors[number] for number, _, _ in self._results], plain=True)


def _discard(recorded: Tape, formals: list[Handle]) -> None:
    """The recording's own tensors never existed on the procs."""
    for borrow in list(recorded.borrows):
        borrow._end()
    gone: dict[Place, Memory] = {}
    for handle in [*formals, *recorded.made.values()]:
        place = handle.memory.place
        if place not in gone:
            gone[place] = Memory(place)
            gone[place].drop("was made by a compiled function, which did not return it")
        handle.move_to(gone[place])


def _verify(name: str, first: _Recording, second: _Recording) -> None:
    for index, ((old, was), (new, now)) in enumerate(zip(first.trace, second.trace, strict=False)):
        if old != new:
            raise RuntimeError(
                f"compiled function {name} diverges from its recording, at operation {index}.\n"
                f"Recorded:\n{''.join(was[-3:])}Now:\n{''.join(now[-3:]).rstrip()}"
            )


def _key_of(leaf: Any, name: str) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        raise local_tensor(leaf, f"compiled function {name}")
    if isinstance(leaf, float):
        return float, leaf.hex()
    if isinstance(leaf, Hashable):
        return type(leaf), leaf
    packed, tensors = pack(leaf, Tensor)
    return packed, tuple(tensor._handle.number for tensor in tensors)


def _compile(function: Callable[P, R], verify: bool) -> Callable[P, R]:
    name = getattr(function, "__name__", repr(function))
    recordings: dict[Hashable, _Recording] = {}
    unverified: set[Hashable] = set()

    @functools.wraps(function)
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        if tape.get() is not None:
            return function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        tensors = list({id(leaf): leaf for leaf in leaves if type(leaf) is Tensor}.values())
        refuse_gradients(tensors, f"compiled function {name}")
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        memories: dict[Memory, int] = {}
        handles = [tensor._handle for tensor in tensors]
        key = (
            structure,
            ambient.get(),
            (torch.is_grad_enabled(), torch.get_default_dtype(), _autocast_dtypes()),
            tuple(indices[id(x)] if type(x) is Tensor else _key_of(x, name) for x in leaves),
            tuple((h.layout, h.memory.place) for h in handles),
            tuple(memories.setdefault(h.memory, len(memories)) for h in handles),
        )

        def call(formals: list[Tensor]) -> R:
            given = [formals[indices[id(x)]] if type(x) is Tensor else x for x in leaves]
            own_args, own_kwargs = tree_unflatten(given, structure)
            return function(*own_args, **own_kwargs)

        recording = recordings.get(key)
        if recording is None or recording.is_stale():
            recording = recordings[key] = _Recording(call, tensors)
            unverified.add(key)
            if len(recordings) > _MAX_RECORDINGS:
                oldest = next(iter(recordings))
                del recordings[oldest]
                unverified.discard(oldest)
        elif key in unverified:
            if verify:
                _verify(name, recording, _Recording(call, tensors))
            unverified.discard(key)
            recording.trace.clear()
        result: R = recording.replay(tensors)
        return result

    return compiled


def _autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in ("cpu", "cuda")
    )


@overload
def compile(fn: Callable[P, R], verify: bool = True) -> Callable[P, R]: ...
@overload
def compile(*, verify: bool = True) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def compile(fn: Any = None, verify: bool = True) -> Any:
    """Records the operations of `fn`, and later replays them without running its Python.

    Other arguments, or tensors with other metadata or aliasing, make a new recording. With
    `verify`, the first reuse records again, and raises RuntimeError if the two differ. The results
    have no gradients.
    """
    if fn is None:
        return functools.partial(_compile, verify=verify)
    return _compile(fn, verify)
