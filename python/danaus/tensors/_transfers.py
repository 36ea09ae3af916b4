"""The steps that move tensors between procs, and between the lanes of one proc.

Each takes part even if its own input is spoiled, and passes the failure on in place of data. So
nobody waits for a proc that has failed, and whoever depends on it learns why.
"""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, TypeAlias, cast

import torch

from danaus._collective import MAX_MEMBERS, Group, Work
from danaus.errors import PeerError
from danaus.mesh import Point, Shape
from danaus.tensors._errors import RemoteException
from danaus.tensors._lane import Lane, Spoiled, Step, finish_kernels
from danaus.tensors._peers import Team
from danaus.tensors._specs import Spec

# A receiver that has no memory for a tensor takes it in pieces of this size, and discards them.
_PIECE_BYTES = 1 << 22

Value: TypeAlias = torch.Tensor | RemoteException
# Allocates a collective's output, and says how to start it.
Prepare: TypeAlias = Callable[[Any], tuple[torch.Tensor, Callable[[Group], Work]]]


def stages(members: int) -> tuple[int, ...]:
    """The sizes of a grid of that many procs, each of whose rows fits in a group."""
    if members <= MAX_MEMBERS:
        return (members,)
    size = next(size for size in range(MAX_MEMBERS, 0, -1) if members % size == 0)
    if size == 1:
        raise ValueError(
            f"cannot exchange among a multiple of {members} procs: "
            f"their number must be a product of factors of at most {MAX_MEMBERS}"
        )
    return (*stages(members // size), size)


@cache
def _along(shape: Shape, dims: tuple[str, ...], rank: int) -> tuple[int, ...]:
    """The ranks that differ from `rank` only in `dims`."""
    for label, position in Point(shape._ranks.index(rank), shape.extent).items():
        if label not in dims:
            shape = shape.at(label, position)
    return shape._ranks


def _row(ranks: tuple[int, ...], sizes: Sequence[int], axis: int, rank: int) -> tuple[int, ...]:
    """The ranks that lie with `rank` along one axis of the grid."""
    stride, index = prod(sizes[axis + 1 :]), ranks.index(rank)
    first = index - index // stride % sizes[axis] * stride
    return ranks[first : first + sizes[axis] * stride : stride]


def _first_failure(group: Group, own: RemoteException | None) -> RemoteException | None:
    """The failure of the lowest member that has one."""
    account = bytearray(pickle.dumps(own) if own else b"")
    word = array("q", [(MAX_MEMBERS - group.rank) << 32 | len(account) if own else 0])
    group.allreduce(word, word, op="max", inline=True).wait()
    if not word[0]:
        return None
    root, size = MAX_MEMBERS - (word[0] >> 32), word[0] & 0xFFFFFFFF
    account = account if root == group.rank else bytearray(size)
    group.broadcast(account, root, inline=True).wait()
    failure: RemoteException = pickle.loads(account)
    return failure


def _collective(lane: Lane, ranks: tuple[int, ...], value: Value | None, prepare: Prepare) -> Value:
    failure = value if isinstance(value, RemoteException) else None
    if failure is None:
        try:
            output, start = prepare(value)
        except Exception as error:
            failure = lane.blame(error)
    try:
        with lane.peers.joined(Team((lane.stream,), ranks)) as group:
            failure = _first_failure(group, failure)
            if failure is None:
                start(group).wait()
    except Exception as error:
        return failure or lane.blame(error)
    return failure or output


def _addressable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().resolve_conj().resolve_neg().contiguous()


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@dataclass
class Reduce(Step):
    """A second input is where the result goes, in place of an output."""

    shape: Shape
    dims: tuple[str, ...]
    sizes: tuple[int, ...]
    reduction: str
    scatter: bool
    spec: Spec
    writes: tuple[int, ...] = ()
    takes_failures = True

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        rank, value = lane.peers.rank, inputs[0]
        ranks = _along(self.shape, self.dims, rank)
        in_place = bool(self.writes) and inputs[1] is value
        axes = range(len(self.sizes))
        for axis in reversed(axes) if self.reduction == "stack" else axes:
            prepare = partial(self._prepare, axis, in_place)
            value = _collective(lane, _row(ranks, self.sizes, axis, rank), value, prepare)
        if isinstance(value, RemoteException):
            raise Spoiled(value)
        if self.reduction == "avg" and not self._is_inexact():
            value.div_(len(ranks), rounding_mode="trunc")
        if not self.writes:
            return (value.reshape(self.spec.shape).contiguous().to(self.spec.device),)
        if isinstance(inputs[1], torch.Tensor) and inputs[1] is not value:
            inputs[1].copy_(value.reshape(self.spec.shape))
        return ()

    def _is_inexact(self) -> bool:
        return self.spec.dtype.is_floating_point or self.spec.dtype.is_complex

    def _prepare(
        self, axis: int, in_place: bool, tensor: torch.Tensor
    ) -> tuple[torch.Tensor, Callable[[Group], Work]]:
        size, elements = self.sizes[axis], prod(self.spec.shape)
        if self.reduction == "stack" and self.scatter:
            grid = tensor.reshape(*self.sizes, elements // prod(self.sizes))
            given = _addressable(grid.movedim(axis, 0))
            output = torch.empty_like(given)
            start = partial(Group.alltoall, inputs=list(given), outputs=list(output), inline=True)
            return output.movedim(0, axis), start
        given = _addressable(tensor)
        if self.reduction == "stack":
            output = given.new_empty(size, *given.shape)
            return output, partial(Group.allgather, input=given, outputs=list(output), inline=True)
        op: Any = "sum" if self.reduction == "avg" and not self._is_inexact() else self.reduction
        if self.scatter:
            rows = given.view(size, given.numel() // size)
            output = given.new_empty(rows.shape[1])
            parts, whole = list(_reals(rows)), _reals(output)
            return output, lambda group: group.reduce_scatter(parts, whole, op=op, inline=True)
        output = given if in_place or given is not tensor else torch.empty_like(given)
        source, target = _reals(given), _reals(output)
        return output, lambda group: group.allreduce(source, target, op=op, inline=True)


@cache
def _receivers(source: Shape, destination: Shape, sender: int) -> tuple[int, ...]:
    for label, position in Point(source._ranks.index(sender), source.extent).items():
        destination = destination.at(label, position)
    return destination._ranks


@cache
def _sender(source: Shape, destination: Shape, receiver: int) -> int:
    point = Point(destination._ranks.index(receiver), destination.extent)
    for label in source.labels:
        source = source.at(label, point[label])
    return source._ranks[0]


def _pieces(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    if not tensor.numel():
        return ()
    data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return torch.split(data, _PIECE_BYTES)


@dataclass
class Move(Step):
    """A sender gives its tensor to the first of its receivers, which broadcasts it to the rest."""

    source: Shape
    destination: Shape
    streams: tuple[int, int]
    sizes: tuple[int, ...]
    spec: Spec
    takes_failures = True

    def _empty(self) -> torch.Tensor:
        return torch.empty(self.spec.shape, dtype=self.spec.dtype, device="cpu")


class Send(Move):
    """Sends a copy and goes on, so that the stages of a pipeline overlap."""

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        rank, value = lane.peers.rank, inputs[0]
        receiver = _receivers(self.source, self.destination, rank)[0]
        lane.outbox.make_room()
        if isinstance(value, torch.Tensor):
            try:
                value = self._empty().copy_(value)
            except Exception as error:
                value = lane.blame(error)
        if receiver == rank:
            lane.peers.chute(*self.streams).put([value])
            return ()
        parts: list[Any]
        if isinstance(value, RemoteException):
            account = pickle.dumps(value)
            parts = [array("q", [len(account)]), account]
        else:
            parts = [array("q", [0]), *_pieces(value)]
        with suppress(PeerError), lane.peers.joined(Team(self.streams, (rank, receiver))) as group:
            for part in parts:
                lane.outbox.add(group.send(part, 1), len(part))
        return ()


class Receive(Move):
    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        rank = lane.peers.rank
        sender = _sender(self.source, self.destination, rank)
        ranks = _receivers(self.source, self.destination, sender)
        value = self._receive(lane, sender) if rank == ranks[0] else None
        for axis, size in enumerate(self.sizes):
            if size > 1 and ranks.index(rank) % prod(self.sizes[axis + 1 :]) == 0:
                value = _collective(lane, _row(ranks, self.sizes, axis, rank), value, self._share)
        return (value.to(self.spec.device) if isinstance(value, torch.Tensor) else value,)

    def _share(self, held: torch.Tensor | None) -> tuple[torch.Tensor, Callable[[Group], Work]]:
        tensor = self._empty() if held is None else held
        return tensor, lambda group: group.broadcast(tensor, 0, inline=True)

    def _receive(self, lane: Lane, sender: int) -> Value:
        if sender == lane.peers.rank:
            return cast(Value, lane.peers.chute(*self.streams).get()[0])
        try:
            with lane.peers.joined(Team(self.streams, (sender, lane.peers.rank))) as group:
                size = array("q", [0])
                group.recv(size, 0, inline=True).wait()
                if not size[0]:
                    return self._receive_data(lane, group)
                account = bytearray(size[0])
                group.recv(account, 0, inline=True).wait()
                return cast(RemoteException, pickle.loads(account))
        except Exception as error:
            return lane.blame(error)

    def _receive_data(self, lane: Lane, group: Group) -> Value:
        value: Value
        pieces: Sequence[Any]
        try:
            value = self._empty()
            pieces = _pieces(value)
        except Exception as error:
            value, size = lane.blame(error), self.spec.storage_bytes
            scratch = memoryview(bytearray(_PIECE_BYTES))
            pieces = [scratch[: size - start] for start in range(0, size, _PIECE_BYTES)]
        for piece in pieces:
            group.recv(piece, 0, inline=True).wait()
        return value


@dataclass
class Give(Step):
    """Passes its inputs, if it has any, to another stream of the same proc."""

    destination: int
    takes_failures = True

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        try:
            finish_kernels()
        finally:
            views = [each.detach() if isinstance(each, torch.Tensor) else each for each in inputs]
            lane.peers.chute(lane.stream, self.destination).put(views)
        return ()


@dataclass
class Take(Step):
    source: int

    def run(self, lane: Lane, inputs: list[Any], extra: Any) -> Sequence[Any]:
        return lane.peers.chute(self.source, lane.stream).get()
