"""Which members of a mesh a view names. The arithmetic is the C library's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod
from operator import index
from typing import Any

from danaus import _mesh
from danaus.mesh._extent import Extent


class _OutOfRange(IndexError, ValueError):
    """Monarch raises IndexError from a mesh, and ValueError from a shape."""


def _numbered(sizes: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(map(str, range(len(sizes))))


class NDSlice:
    """The ranks `offset + sum(coordinate * stride)`, for all coordinates below `sizes`."""

    __slots__ = ("_layout",)

    def __init__(self, *, offset: int, sizes: Iterable[int], strides: Iterable[int]) -> None:
        sizes = tuple(sizes)
        self._layout = _mesh.check((_numbered(sizes), offset, sizes, tuple(strides)))

    @staticmethod
    def new_row_major(sizes: Iterable[int]) -> NDSlice:
        sizes = tuple(sizes)
        return NDSlice(offset=0, sizes=sizes, strides=_mesh.whole(_numbered(sizes), sizes)[3])

    @property
    def offset(self) -> int:
        return self._layout[1]

    @property
    def sizes(self) -> list[int]:
        return list(self._layout[2])

    @property
    def strides(self) -> list[int]:
        return list(self._layout[3])

    @property
    def ndim(self) -> int:
        return len(self._layout[2])

    def __iter__(self) -> Iterator[int]:
        return iter(_mesh.ranks(self._layout))

    def __len__(self) -> int:
        return prod(self._layout[2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NDSlice) and self._layout == other._layout

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return f"NDSlice(offset={self.offset}, sizes={self.sizes}, strides={self.strides})"


class Shape:
    """Named dimensions over the ranks of the mesh that a view was cut from. Immutable."""

    def __init__(self, labels: Iterable[str], ndslice: NDSlice) -> None:
        self._layout = _mesh.check((tuple(labels), *ndslice._layout[1:]))

    @staticmethod
    def _of(layout: _mesh.Layout) -> Shape:
        shape = Shape.__new__(Shape)
        shape._layout = layout
        return shape

    @staticmethod
    def from_extent(extent: Extent) -> Shape:
        """The shape of a whole mesh."""
        return Shape._of((extent._labels, 0, extent._sizes, extent._strides))

    @property
    def labels(self) -> list[str]:
        return list(self._layout[0])

    @property
    def ndslice(self) -> NDSlice:
        _, offset, sizes, strides = self._layout
        return NDSlice(offset=offset, sizes=sizes, strides=strides)

    @cached_property
    def extent(self) -> Extent:
        return Extent(self._layout[0], self._layout[2])

    @cached_property
    def _ranks(self) -> tuple[int, ...]:
        return _mesh.ranks(self._layout)

    @cached_property
    def _dense(self) -> Shape:
        """The same dimensions, with ranks counted from 0."""
        return Shape.from_extent(self.extent)

    def ranks(self) -> list[int]:
        """Each member's rank in the mesh that this view was cut from, in row-major order."""
        return list(self._ranks)

    def at(self, label: str, position: int) -> Shape:
        """Picks one index of a dimension, which it removes."""
        size = self.extent[label]
        if not 0 <= index(position) < size:
            raise _OutOfRange(f"index {position} is out of range for {label!r}, of size {size}")
        return Shape._of(_mesh.at(self._layout, label, position))

    def select(self, label: str, indices: slice) -> Shape:
        """Keeps some indices of a dimension, renumbered from 0."""
        size = self.extent[label]
        chosen = range(size)[indices]
        if chosen.step < 0:
            raise ValueError(f"cannot reverse {label!r}: the step is {chosen.step}")
        if not chosen:
            raise ValueError(f"{indices} selects nothing from {label!r}, of size {size}")
        step = min(chosen.step, size)
        return Shape._of(_mesh.select(self._layout, label, chosen.start, chosen.stop, step))

    def __len__(self) -> int:
        return prod(self._layout[2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self._layout == other._layout

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return f"Shape({self.labels}, {self.ndslice})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Shape._of, (self._layout,)
