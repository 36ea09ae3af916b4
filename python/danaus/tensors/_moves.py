"""Reductions and copies between procs, as the controller checks and issues them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import tree_map_only

from danaus.actor import ProcMesh
from danaus.mesh import Shape
from danaus.tensors._errors import misuse
from danaus.tensors._places import (
    Handle,
    Layout,
    Memory,
    Place,
    check_place,
    check_stream,
    claim_for_writing,
    entry,
    in_backward,
    issue,
    layout_of,
    place_of,
)
from danaus.tensors._specs import Spec
from danaus.tensors._streams import Stream, get_active_stream
from danaus.tensors._tensor import Tensor, distributed, refuse_gradients, wrap
from danaus.tensors._transfers import Receive, Reduce, Send, stages

T = TypeVar("T")

_FLOATS = {torch.float64, torch.float32, torch.bfloat16, torch.float16}
_INTEGERS = {torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64}
_COMPLEX = {torch.complex64, torch.complex128}
_ORDERED = _FLOATS | _INTEGERS | {torch.bool}
_DTYPES = {
    "sum": _ORDERED | _COMPLEX,
    "avg": _FLOATS | _INTEGERS | _COMPLEX,
    **dict.fromkeys(("product", "min", "max"), _ORDERED),
    **dict.fromkeys(("band", "bor", "bxor"), _INTEGERS | {torch.bool}),
}
_PLANS = 1 << 10


def _source_place(tensor: Tensor, user: str) -> Place:
    memory = tensor._handle.memory
    memory.check_readable()
    if not in_backward():
        check_stream(memory, get_active_stream())
    refuse_gradients([tensor], user)
    return memory.place


@lru_cache(_PLANS)
def _plan_reduction(
    mesh: Shape, dims: tuple[str, ...], reduction: str, scatter: bool, given: Layout, has_out: bool
) -> tuple[bytes, Layout]:
    if reduction != "stack" and reduction not in _DTYPES:
        raise ValueError(f"there is no reduction {reduction!r}: use {', '.join(_DTYPES)} or stack")
    members = 1
    for dim in dims:
        if dim not in mesh.labels:
            raise KeyError(f"the mesh has no dimension {dim!r}: its dimensions are {mesh.labels}")
        members *= mesh.extent[dim]
    if len(set(dims)) != len(dims):
        raise ValueError(f"a dimension is named twice in {list(dims)}")
    if len(dims) != 1 and (scatter or reduction == "stack"):
        raise ValueError(f"stack and scatter need one dimension, not {list(dims)}")
    shape, dtype = given.spec.shape, given.spec.dtype
    if reduction != "stack" and dtype not in _DTYPES[reduction]:
        raise TypeError(f"the reduction {reduction!r} is not defined for {dtype}")
    if scatter and shape[:1] != (members,):
        raise TypeError(
            f"to scatter over {dims[0]!r}, axis 0 must have size {members}, "
            f"but the shape is {list(shape)}"
        )
    if scatter != (reduction == "stack"):
        shape = shape[1:] if scatter else (members, *shape)
    spec = Spec.contiguous(shape, dtype, given.spec.device)
    step = Reduce(mesh, dims, stages(members), reduction, scatter, spec, (1,) if has_out else ())
    return step.recipe(), layout_of(spec)


def reduce_tensor(
    tensor: Tensor,
    dims: str | Sequence[str],
    reduction: str,
    scatter: bool,
    mesh: ProcMesh | None,
    out: Tensor | None,
) -> Tensor:
    if mesh is not None:
        raise NotImplementedError("reduce cannot leave its mesh: follow it with to_mesh")
    place, handle = _source_place(tensor, "reduce"), tensor._handle
    shape = place.mesh._shape
    labels = (dims,) if isinstance(dims, str) else tuple(dims or shape.labels)
    recipe, layout = _plan_reduction(
        shape, labels, reduction, bool(scatter), handle.layout, out is not None
    )
    if out is None:
        result = Handle(layout, Memory(place))
        issue(entry(place, recipe, (handle,), (result,)))
        return wrap(result)

    target = distributed(out, "reduce")._handle
    check_place([target], place)
    refuse_gradients([out], "reduce")
    found, wanted = target.layout.spec, layout.spec
    if (found.shape, found.dtype, found.device) != (wanted.shape, wanted.dtype, wanted.device):
        raise ValueError(f"the result of reduce is {wanted}, and cannot be written to {found}")
    claim_for_writing([target.memory])
    issue(entry(place, recipe, (handle, target), ()))
    torch.autograd.graph.increment_version(out)
    return out


@lru_cache(_PLANS)
def _plan_move(
    source: Shape, destination: Shape, streams: tuple[int, int], given: Layout
) -> tuple[bytes, bytes, Layout]:
    for label, size in source.extent.items():
        if destination.extent.get(label) != size:
            raise ValueError(
                f"cannot copy from {source.extent} to {destination.extent}: "
                f"the destination needs a dimension {label!r} of size {size}"
            )
    spec = Spec.contiguous(given.spec.shape, given.spec.dtype, given.spec.device)
    move = (source, destination, streams, stages(len(destination) // len(source)), spec)
    return Send(*move).recipe(), Receive(*move).recipe(), layout_of(spec)


class MeshSlice:
    """A tensor on some of its procs."""

    def __init__(self, tensor: Tensor, procs: ProcMesh) -> None:
        self._tensor = tensor
        self._procs = procs

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Tensor:
        """The result belongs to `stream`, or else to the tensor's own."""
        source, handle = _source_place(self._tensor, "to_mesh"), self._tensor._handle
        if not isinstance(mesh, ProcMesh):
            raise TypeError(f"to_mesh needs a ProcMesh, not {type(mesh).__name__}")
        if mesh._members.nodes != source.engine.procs.nodes:
            raise misuse(
                "WRONG_MESH", f"{source.mesh} and {mesh} are not slices of one spawn_procs call"
            )
        destination = place_of(mesh, stream or source.stream, source.engine)
        streams = (source.stream_number, destination.stream_number)
        senders = self._procs._shape
        send, receive, layout = _plan_move(senders, mesh._shape, streams, handle.layout)
        result = Handle(layout, Memory(destination))
        issue(
            entry(source.only(senders._ranks), send, (handle,), ()),
            entry(destination, receive, (), (result,)),
        )
        return wrap(result)


def _map(function: Callable[[Tensor], Any], tensors: T, user: str) -> T:
    return cast(T, tree_map_only(torch.Tensor, lambda t: function(distributed(t, user)), tensors))


def reduce(
    tensors: T,
    dims: str | Sequence[str],
    reduction: str = "sum",
    scatter: bool = False,
    mesh: ProcMesh | None = None,
) -> T:
    """`Tensor.reduce`, for each tensor of a pytree."""
    return _map(lambda tensor: tensor.reduce(dims, reduction, scatter, mesh), tensors, "reduce")


def reduce_(
    tensors: T,
    dims: str | Sequence[str],
    reduction: str = "sum",
    scatter: bool = False,
    mesh: ProcMesh | None = None,
) -> T:
    """`Tensor.reduce_`, for each tensor of a pytree."""
    return _map(lambda tensor: tensor.reduce_(dims, reduction, scatter, mesh), tensors, "reduce_")


def to_mesh(tensors: T, mesh: ProcMesh, stream: Stream | None = None) -> T:
    """`Tensor.to_mesh`, for each tensor of a pytree."""
    leaves = (torch.Tensor, MeshSlice)

    def move(leaf: Any) -> Tensor:
        source = leaf if isinstance(leaf, MeshSlice) else distributed(leaf, "to_mesh")
        return source.to_mesh(mesh, stream)

    return cast(T, tree_map_only(leaves, move, tensors))


class MeshSlices:
    """A pytree of tensors on some of their procs."""

    def __init__(self, slices: Any) -> None:
        self._slices = slices

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Any:
        return to_mesh(self._slices, mesh, stream)


def slice_mesh(tensors: Any, /, **dims: int | slice) -> MeshSlices:
    """`Tensor.slice_mesh`, for each tensor of a pytree."""
    return MeshSlices(_map(lambda tensor: tensor.slice_mesh(**dims), tensors, "slice_mesh"))
