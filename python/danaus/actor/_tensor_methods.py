"""What a mesh of procs offers for distributed tensors. Torch is imported on first use."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, cast

from danaus.mesh import MeshTrait, Point

if TYPE_CHECKING:
    from danaus.actor._proc_mesh import ProcMesh
    from danaus.tensors import Tensor


class TensorMethods(MeshTrait):
    def activate(self) -> AbstractContextManager[None]:
        """Within it, torch makes its tensors on each of these procs. See `danaus.tensors`."""
        from danaus.tensors._activation import activate

        return activate(cast("ProcMesh", self))

    def rank_tensor(self, dim: str | Sequence[str]) -> Tensor:
        """A scalar that holds each proc's coordinate, or its row-major rank in several."""
        from danaus.tensors._activation import rank_tensor

        return rank_tensor(cast("ProcMesh", self), dim)

    def rank_tensors(self) -> dict[str, Tensor]:
        return {label: self.rank_tensor(label) for label in self._labels}

    def to_table(self) -> str:
        """A line for each proc: its coordinates here, and its rank in the mesh that was spawned."""
        rows = [[*self._labels, "proc"]]
        for position, rank in enumerate(self._shape._ranks):
            rows.append([*map(str, Point(position, self.extent).values()), str(rank)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
