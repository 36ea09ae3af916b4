"""The sizes of a mesh's dimensions, and a position among them."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from operator import index
from typing import Any

from danaus import _mesh


class _UnknownDimension(KeyError, ValueError):
    """Monarch raises ValueError, and `Mapping.get` and `in` need KeyError."""

    __str__ = ValueError.__str__


class Extent(Mapping[str, int]):
    """A read-only mapping from the name of each dimension to its size."""

    __slots__ = ("_labels", "_sizes", "_strides")

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        self._labels, _, self._sizes, self._strides = _mesh.whole(tuple(labels), tuple(sizes))

    @property
    def labels(self) -> list[str]:
        return list(self._labels)

    @property
    def sizes(self) -> list[int]:
        return list(self._sizes)

    @property
    def nelements(self) -> int:
        return prod(self._sizes)

    def _axis(self, label: str) -> int:
        if label not in self._labels:
            raise _UnknownDimension(f"no dimension {label!r} among {self.labels}")
        return self._labels.index(label)

    def keys(self) -> list[str]:  # type: ignore[override]
        return self.labels

    def __getitem__(self, label: str) -> int:
        return self._sizes[self._axis(label)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Extent)
            and self._labels == other._labels
            and self._sizes == other._sizes
        )

    def __hash__(self) -> int:
        return hash((self._labels, self._sizes))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self.items()) + "}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Extent, (self._labels, self._sizes)


class Point(Mapping[str, int]):
    """A read-only mapping from the name of each dimension to an index in it."""

    __slots__ = ("_extent", "_rank")

    def __init__(self, rank: int, extent: Extent) -> None:
        if not isinstance(extent, Extent):
            raise TypeError(f"expected an Extent, got {extent!r}")
        self._rank = index(rank)
        self._extent = extent
        if not 0 <= self._rank < extent.nelements:
            raise ValueError(f"rank {rank} is out of range for {extent}")

    @property
    def rank(self) -> int:
        """The position in row-major order."""
        return self._rank

    @property
    def extent(self) -> Extent:
        return self._extent

    def size(self, label: str) -> int:
        return self._extent[label]

    def keys(self) -> list[str]:  # type: ignore[override]
        return self._extent.labels

    def __getitem__(self, label: str) -> int:
        extent = self._extent
        axis = extent._axis(label)
        return self._rank // extent._strides[axis] % extent._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._extent)

    def __len__(self) -> int:
        return len(self._extent)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Point) and self._rank == other._rank and self._extent == other._extent
        )

    def __hash__(self) -> int:
        return hash((self._rank, self._extent))

    def __repr__(self) -> str:
        dims = (f"{label!r}: {self[label]}/{size}" for label, size in self._extent.items())
        return "{" + ", ".join(dims) + "}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Point, (self._rank, self._extent)
