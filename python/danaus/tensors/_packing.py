"""Finding the tensors in any value, by pickling it, and putting others in their place."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch

from danaus.actor._pickling import _Pickler
from danaus.mesh import MeshTrait

T = TypeVar("T", bound=torch.Tensor)

# What stays the very same object when a value is rebuilt in the process that it came from.
_KEPT = (torch.Tensor, type, FunctionType, MeshTrait)


class _Splitter(_Pickler):
    def __init__(self, file: io.BytesIO, is_part: Callable[[Any], bool], merge: bool) -> None:
        super().__init__(file, 5)
        self.parts: list[Any] = []
        self._is_part = is_part
        self._merge = merge
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not self._is_part(value):
            return None
        if not (self._merge and id(value) in self._indices):
            self._indices[id(value)] = len(self.parts)
            self.parts.append(value)
        return self._indices[id(value)]


class _Joiner(pickle.Unpickler):
    def __init__(self, data: bytes, parts: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._parts = parts

    def persistent_load(self, index: int) -> Any:
        return self._parts[index]


def _split(value: Any, is_part: Callable[[Any], bool], merge: bool) -> tuple[bytes, list[Any]]:
    file = io.BytesIO()
    splitter = _Splitter(file, is_part, merge)
    splitter.dump(value)
    # The pickler is part of a cycle, which must not keep tensors alive.
    parts, splitter.parts = splitter.parts, []
    splitter.clear_memo()
    return file.getvalue(), parts


def _roles(tensors: Iterable[torch.Tensor]) -> tuple[bool | None, ...]:
    """For a parameter, whether it is trained. A module needs its parameters to stay such."""
    return tuple(t.requires_grad if isinstance(t, torch.nn.Parameter) else None for t in tensors)


def _cast(tensors: Iterable[torch.Tensor], roles: Sequence[bool | None]) -> list[torch.Tensor]:
    pairs = zip(tensors, roles, strict=True)
    return [t if role is None else torch.nn.Parameter(t, role) for t, role in pairs]


Packed = tuple[bytes, tuple[bool | None, ...]]


def pack(value: Any, kind: type[T]) -> tuple[Packed, list[T]]:
    """For another process: `value` without its tensors of that kind, and those."""
    data, tensors = _split(value, lambda part: type(part) is kind, merge=True)
    return (data, _roles(tensors)), tensors


def unpack(packed: Packed, tensors: Iterable[torch.Tensor]) -> Any:
    data, roles = packed
    return _Joiner(data, _cast(tensors, roles)).load()


class Outline(Generic[T]):
    """A copy of a value with holes where its tensors were."""

    def __init__(self, data: bytes, parts: list[Any], roles: tuple[bool | None, ...]) -> None:
        self._data = data
        self._parts = parts
        self._roles = roles

    @staticmethod
    def of(value: Any, kind: type[T], merge: bool = True) -> tuple[Outline[T], list[T]]:
        """Without `merge`, a tensor that is there twice leaves two holes."""
        data, parts = _split(value, lambda part: isinstance(part, _KEPT), merge)
        tensors = [part for part in parts if isinstance(part, kind)]
        rest = [None if isinstance(part, kind) else part for part in parts]
        return Outline(data, rest, _roles(tensors)), tensors

    def fill(self, tensors: Iterable[torch.Tensor], plain: bool = False) -> Any:
        """With `plain`, what were parameters are ordinary tensors."""
        given = iter(tensors if plain else _cast(tensors, self._roles))
        parts = [next(given) if part is None else part for part in self._parts]
        return _Joiner(self._data, parts).load()
