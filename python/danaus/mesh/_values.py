"""A value for each point of a shape, as a call to a mesh returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import index
from typing import Any, Generic, Self, TypeVar

from danaus.mesh._extent import Point
from danaus.mesh._shape import Shape
from danaus.mesh._trait import MeshTrait

T_co = TypeVar("T_co", covariant=True)


class ValueMesh(MeshTrait, Generic[T_co]):
    """One value for each point. Iterating gives `(point, value)` pairs in rank order."""

    __slots__ = ("_shape", "_values")

    def __init__(self, shape: Shape, values: Iterable[T_co]) -> None:
        self._shape = shape._dense
        self._values = list(values)
        if len(self._values) != len(shape._ranks):
            raise ValueError(
                f"got {len(self._values)} values, but {shape.extent} has {len(shape)} points"
            )

    def _with_shape(self, shape: Shape) -> Self:
        view = object.__new__(type(self))
        view._shape, view._values = shape, self._values
        return view

    def item(self, /, **coordinates: int) -> T_co:
        """The value at one point. Every dimension must be named."""
        if coordinates.keys() != set(self._labels):
            raise KeyError(f"got the coordinates {list(coordinates)}, but need {self._labels}")
        return self.slice(**{label: index(i) for label, i in coordinates.items()}).get(0)

    def get(self, rank: int) -> T_co:
        """The value at a position in row-major order."""
        return self._values[self._shape._ranks[Point(rank, self.extent).rank]]

    def values(self) -> list[T_co]:
        return [self._values[rank] for rank in self._shape._ranks]

    def items(self) -> Iterator[tuple[Point, T_co]]:
        extent = self.extent
        return ((Point(rank, extent), value) for rank, value in enumerate(self.values()))

    def __iter__(self) -> Iterator[tuple[Point, T_co]]:
        return self.items()

    def __repr__(self) -> str:
        pairs = "".join(f"\n  {pair!r}," for pair in self)
        return f"ValueMesh({self.extent}):{pairs}"

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueMesh, (self._shape, self.values())
