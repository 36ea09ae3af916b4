"""The operations that every kind of mesh has."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from math import prod
from operator import index
from typing import Self

from danaus import _mesh
from danaus.mesh._extent import Extent
from danaus.mesh._shape import Shape


def _checked_size(label: str, size: object) -> int:
    if not isinstance(size, int) or size < 1:
        raise ValueError(
            f"{label!r} is not a dimension to split, so it needs a positive size, not {size!r}"
        )
    return size


class MeshTrait:
    """Slicing and reshaping. Each operation gives a view, which does not own what it names.

    A subclass keeps its shape in `_shape`, and makes views in `_with_shape`.
    """

    __slots__ = ()

    _shape: Shape

    def _with_shape(self, shape: Shape) -> Self:
        """Makes the view of `shape`, whose ranks count in the same mesh as those of `_shape`."""
        raise NotImplementedError

    def slice(self, /, **dims: int | builtins.slice) -> Self:
        """Selects by dimension. An int removes the dimension, and a `slice` keeps it."""
        shape = self._shape
        if unknown := [label for label in dims if label not in self._labels]:
            raise TypeError(f"cannot slice {unknown}: the dimensions are {shape.labels}")
        for label, chosen in dims.items():
            if isinstance(chosen, builtins.slice):
                shape = shape.select(label, chosen)
            else:
                shape = shape.at(label, index(chosen))
        return self._with_shape(shape)

    def split(self, /, **parts: Sequence[str] | int) -> Self:
        """Splits dimensions: `split(gpus=("dp", "tp"), tp=2)`.

        A dimension maps to its new names, outermost first, and a new name maps to its size.
        One size in each split may be left out.
        """
        splits: dict[str, tuple[str, ...]] = {}
        sizes: dict[str, int] = {}
        for label, value in parts.items():
            if label not in self._labels:
                sizes[label] = _checked_size(label, value)
            elif isinstance(value, str | int):
                raise ValueError(f"{label!r} splits into a tuple of names, not {value!r}")
            else:
                splits[label] = tuple(value)
        if unused := sizes.keys() - {name for names in splits.values() for name in names}:
            raise ValueError(f"sizes were given for {sorted(unused)}, which no split names")

        # Each dimension splits alone, as a new name may be the old name of another.
        labels, offset, old_sizes, old_strides = self._shape._layout
        new_labels: tuple[str, ...] = ()
        new_sizes: tuple[int, ...] = ()
        new_strides: tuple[int, ...] = ()
        for label, size, stride in zip(labels, old_sizes, old_strides, strict=True):
            names = splits.get(label, (label,))
            given = tuple(sizes.get(name, 0) for name in names)
            part = _mesh.split(((label,), 0, (size,), (stride,)), label, names, given)
            new_labels += part[0]
            new_sizes += part[2]
            new_strides += part[3]
        layout = _mesh.check((new_labels, offset, new_sizes, new_strides))
        return self._with_shape(Shape._of(layout))

    def flatten(self, name: str) -> Self:
        """Puts all members in one dimension. Their ranks must be contiguous."""
        return self._with_shape(Shape._of(_mesh.flatten(self._shape._layout, name)))

    def rename(self, /, **names: str) -> Self:
        """Renames dimensions: `rename(gpus="tp")`."""
        return self.split(**{old: (new,) for old, new in names.items()})

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The size of the whole mesh, of one dimension, or of several together."""
        if dim is None:
            return len(self)
        extent = self._shape.extent
        return prod(extent[label] for label in ([dim] if isinstance(dim, str) else dim))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self._shape.extent)

    @property
    def extent(self) -> Extent:
        return self._shape.extent

    @property
    def _labels(self) -> list[str]:
        return self._shape.labels

    def __len__(self) -> int:
        return len(self._shape)
