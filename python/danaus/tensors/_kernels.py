"""The steps that run one of torch's operators in a proc."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from danaus.tensors._lane import Lane, Step
from danaus.tensors._specs import Observer, Result, Spec

# Odd, so that ranks get seeds that differ even in the 32 bits that the CPU's generator uses.
_RANK_STRIDE = 0x9E3779B97F4A7C15


class Hole(Enum):
    TENSOR = 0
    NUMBER = 1


_TENSOR, _NUMBER = Hole.TENSOR, Hole.NUMBER


def fill(template: list[Any], tensors: Iterator[Any], numbers: Iterator[Any]) -> list[Any]:
    return [
        next(tensors)
        if item is _TENSOR
        else next(numbers)
        if item is _NUMBER
        else fill(item, tensors, numbers)
        if type(item) is list
        else item
        for item in template
    ]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _with_holes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_holes(item) for item in value]
    return _TENSOR if isinstance(value, torch.Tensor) else value


# Where a proc finds a custom operator: a module that registers it, or its own pickled function.
Origin = str | bytes | None


@cache
def _operator(name: str, origin: Origin) -> Any:
    if isinstance(origin, str):
        import_module(origin)
    try:
        return attrgetter(name)(torch.ops)
    except AttributeError:
        if isinstance(origin, bytes):
            return pickle.loads(origin)
    raise LookupError(
        f"the operator {name} is not registered in this proc: name its module in the `preload` "
        "of spawn_procs, or import it in a remote function"
    )


class Effects(NamedTuple):
    """What an operator returns, and what it does to its inputs besides their data."""

    # Its return value, with holes, in a list of one.
    template: list[Any]
    # For each hole, its position among the leaves, and a new tensor or the index of an input.
    returned: list[tuple[int, Result | int]]
    reshaped: list[tuple[int, Result]]


class Call(NamedTuple):
    """An operator's arguments, with holes. The last of them are those named in `keywords`."""

    name: str
    template: list[Any]
    keywords: tuple[str, ...]
    origin: Origin

    def apply(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        name, template, keywords, origin = self
        values = fill(template, iter(tensors), iter(numbers))
        if not keywords:
            return _operator(name, origin)(*values)
        named = dict(zip(keywords, values[-len(keywords) :], strict=True))
        return _operator(name, origin)(*values[: -len(keywords)], **named)

    def observe(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Effects:
        observer = Observer(tensors)
        before = observer.results(tensors)
        value = self.apply(tensors, numbers)
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        returned: list[tuple[int, Result | int]] = [
            (position, indices[id(leaf)] if id(leaf) in indices else observer.result(leaf))
            for position, leaf in enumerate(_leaves(value))
            if isinstance(leaf, torch.Tensor)
        ]
        after = enumerate(observer.results(tensors))
        reshaped = [(index, result) for index, result in after if result != before[index]]
        return Effects([_with_holes(value)], returned, reshaped)


_seeding = threading.Lock()
_own_seeds: dict[str, int] = {}


def note_own_seeds() -> None:
    """From now on, a proc whose generator is given another seed follows that one."""
    _own_seeds["cpu"] = torch.initial_seed()


def _seeded(device: torch.device, seed: int, draw: Callable[[], Any]) -> Any:
    if torch.initial_seed() != _own_seeds["cpu"]:
        return draw()
    generator = torch.default_generator
    if device.type == "cuda":
        torch.cuda.init()
        generator = torch.cuda.default_generators[device.index or 0]
    with _seeding:
        state = generator.get_state()
        generator.manual_seed(seed % (1 << 64))
        try:
            return draw()
        finally:
            generator.set_state(state)


@dataclass
class Operator(Step):
    """Its extra is the numbers for the holes and then, if it draws on `random_on`, a seed."""

    call: Call
    # For each output, its position among the leaves, and its spec unless it is a view.
    outputs: list[tuple[int, Spec | None]]
    random_on: torch.device | None
    default_dtype: torch.dtype
    writes: tuple[int, ...] = ()

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        if self.random_on is None:
            value = self.call.apply(inputs, extra)
        else:
            seed = extra[-1] + lane.salt + lane.peers.rank * _RANK_STRIDE
            value = _seeded(self.random_on, seed, lambda: self.call.apply(inputs, extra))
        leaves = (value,) if type(value) is torch.Tensor else _leaves(value)
        return [self._mend(leaves[position], spec) for position, spec in self.outputs]

    def _mend(self, tensor: torch.Tensor | None, spec: Spec | None) -> torch.Tensor | None:
        """A kernel may lay its result out otherwise than its fake does."""
        if tensor is None or spec is None:
            return tensor
        if tensor.dtype is spec.dtype and tensor.stride() == spec.strides:
            return tensor
        # Some kernels keep scratch for their backward in outputs of which the fake knows nothing.
        if tensor.shape != spec.shape:
            return tensor
        if tensor.dtype == torch.get_default_dtype() and spec.dtype == self.default_dtype:
            tensor = tensor.to(spec.dtype)
        return spec.arrange(tensor)


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset, in memory of its own."""
    copy = Spec.of(tensor).zeros()
    copy.untyped_storage().copy_(tensor.untyped_storage()[: copy.untyped_storage().nbytes()])
    return copy


@dataclass
class TryOperator(Step):
    """Answers with the effects of an operator that has no fake, or whose shapes follow the data."""

    call: Call
    copied: tuple[int, ...]

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        own = [private_copy(t) if i in self.copied else t.detach() for i, t in enumerate(inputs)]
        return (self.call.observe(own, extra),)


@dataclass
class Upload(Step):
    """Its extra is a pickled tensor: the data of `torch.tensor` and the like."""

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        return (pickle.loads(extra),)


def _portable(tensor: torch.Tensor) -> torch.Tensor:
    """A pickle holds a whole storage. A view may be a small part of it, and autograd's constant
    zeros have none."""
    if tensor._is_zerotensor() or tensor.nbytes < tensor.untyped_storage().nbytes():
        tensor = tensor.clone()
    return tensor.cpu().resolve_conj().resolve_neg()


@dataclass
class Download(Step):
    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        return ([_portable(tensor) for tensor in inputs],)


@dataclass
class Lookup(Step):
    """Gives each proc its own number, as a scalar."""

    by_rank: dict[int, int]

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        return (torch.tensor(self.by_rank[lane.peers.rank], device="cpu"),)
