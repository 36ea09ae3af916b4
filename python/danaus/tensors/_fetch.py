"""Bringing one proc's tensors to the controller."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from operator import index
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from danaus.actor import Future
from danaus.actor._future import completed
from danaus.tensors._activation import no_mesh
from danaus.tensors._engine import Target
from danaus.tensors._kernels import Download
from danaus.tensors._packing import Outline
from danaus.tensors._places import Place, check_place, question, refuse_on_tape
from danaus.tensors._tensor import distributed

T = TypeVar("T")

_DOWNLOAD = Download().recipe()


def one_shard(place: Place, coordinates: Mapping[str, int]) -> Target:
    mesh = place.mesh
    if unknown := [label for label in coordinates if label not in mesh.extent]:
        raise ValueError(f"the mesh has no dimensions {unknown}: it is {mesh.extent}")
    point = {label: index(coordinates.get(label, 0)) for label in mesh.extent}
    return place.only(mesh.slice(**point)._shape._ranks)


def fetch_shard(obj: T, shard: Mapping[str, int] | None = None, **coords: int) -> Future[T]:
    """A copy of `obj` in which each distributed tensor is one proc's, as a local CPU tensor.

    The proc is at coordinate 0 in each dimension that `shard` and `coords` leave out.
    """
    refuse_on_tape("fetch a tensor")
    outline, tensors = Outline.of(obj, torch.Tensor)
    if not tensors:
        return completed(obj)
    handles = [distributed(tensor, "fetch_shard")._handle for tensor in tensors]
    place = handles[0].memory.place
    check_place(handles, place)
    target = one_shard(place, {**(shard or {}), **coords})
    # Only a module needs its parameters to stay such.
    is_plain = all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(obj))

    def rebuild(answers: list[Any]) -> Any:
        with no_mesh.activate():
            return outline.fill(answers[0], is_plain)

    return place.engine.ask(target, question(_DOWNLOAD, handles), "fetch_shard", rebuild)


def inspect(obj: T, shard: Mapping[str, int] | None = None, **coords: int) -> T:
    """As `fetch_shard`, and waits."""
    return fetch_shard(obj, shard, **coords).get()


def show(obj: Any, shard: Mapping[str, int] | None = None, **coords: int) -> Any:
    """As `inspect`, and draws the result with the package torchshow."""
    try:
        torchshow = import_module("torchshow")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("show needs torchshow: pip install torchshow") from error
    value = inspect(obj, shard, **coords)
    with no_mesh.activate():
        torchshow.show(value)
    return value
