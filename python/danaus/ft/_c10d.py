"""Danaus's collectives under the signatures of torch's process groups."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from danaus import _collective, _gpu
from danaus.ft._work import Work

ADDING = (dist.ReduceOp.SUM, dist.ReduceOp.AVG)

_OPS = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}


def reduce_op_of(opts: Any) -> Any:
    """The `RedOpType` of a ReduceOp, of options that hold one, or SUM for None."""
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return getattr(op, "op", op)


def mention_detour(work: _collective.Work) -> None:
    if work.detour:
        _warn_once(work.detour)


@functools.cache
def _warn_once(detour: str) -> None:
    logging.getLogger("danaus.ft").warning("GPU tensors go through the host: %s", detour)


def _reduction(opts: Any) -> Any:
    name = reduce_op_of(opts).name
    if name not in _OPS:
        raise ValueError(f"ReduceOp.{name} is not supported")
    return _OPS[name]


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"expected a list of one tensor, not of {len(items)}")
    return items[0]


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous()


def _source(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous() if _gpu.holds(tensor) else _on_host(tensor)


def _numbers(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _split(tensor: Tensor, parts: int, rows: Sequence[int] = ()) -> Sequence[Tensor]:
    if rows:
        return torch.split(tensor, list(rows))
    if tensor.numel() % parts:
        raise ValueError(f"{tensor.numel()} elements cannot be split evenly among {parts} members")
    return tensor.view(parts, tensor.numel() // parts).unbind()


class _Outputs:
    """Stands in for the tensors that a group cannot use as they are, and copies back."""

    def __init__(
        self, tensors: Iterable[Tensor], stage: Callable[[Tensor], Tensor] = _source
    ) -> None:
        self._tensors = list(tensors)
        self.staged = [stage(tensor) for tensor in self._tensors]

    def after(self, works: Iterable[_collective.Work]) -> Work:
        started = list(works)

        def finish() -> None:
            for work in started:
                work.wait()
                mention_detour(work)
            for tensor, staged in zip(self._tensors, self.staged, strict=True):
                if tensor.data_ptr() != staged.data_ptr():
                    tensor.detach().copy_(staged)

        return Work(self._tensors, finish, lambda: all(work.done() for work in started))


class Collectives:
    def __init__(self, group: _collective.Group, timeout: timedelta, direct: bool) -> None:
        self.group, self._direct = group, direct
        self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.timeout = timeout.total_seconds()

    def size(self) -> int:
        return self.group.size

    def rank(self) -> int:
        return self.group.rank

    def abort(self) -> None:
        self.group.abort()

    def allreduce(self, tensors: Sequence[Tensor], opts: Any) -> Work:
        outputs, op = _Outputs(tensors), _reduction(opts)
        if op not in ("sum", "avg") and any(tensor.is_complex() for tensor in tensors):
            raise ValueError(f"complex numbers can only be summed or averaged, not given to {op}")
        arrays = map(_numbers, outputs.staged)
        return outputs.after(
            self.group.allreduce(array, array, op=op, direct=self._direct) for array in arrays
        )

    allreduce_coalesced = allreduce

    def _allreduce_quantized(self, tensors: Sequence[Tensor], opts: Any) -> Work:
        outputs, op = _Outputs(tensors), _reduction(opts)
        return outputs.after(
            self.group.allreduce_quantized(array, array, op=op) for array in outputs.staged
        )

    def allgather(
        self, output_tensors: Sequence[Sequence[Tensor]], input_tensor: Sequence[Tensor], opts: Any
    ) -> Work:
        outputs = _Outputs(_only(output_tensors))
        return outputs.after(
            [
                self.group.allgather(
                    _source(_only(input_tensor)), outputs.staged, direct=self._direct
                )
            ]
        )

    def allgather_into_tensor_coalesced(
        self, output_tensors: Sequence[Tensor], input_tensors: Sequence[Tensor], opts: Any
    ) -> Work:
        outputs = _Outputs(output_tensors)
        return outputs.after(
            self.group.allgather(_source(own), _split(whole, self.size()), direct=self._direct)
            for whole, own in zip(outputs.staged, input_tensors, strict=True)
        )

    def reduce_scatter(
        self, output_tensors: Sequence[Tensor], input_tensors: Sequence[Sequence[Tensor]], opts: Any
    ) -> Work:
        outputs, op = _Outputs(output_tensors), _reduction(opts)
        return outputs.after(
            self.group.reduce_scatter(
                [_source(part) for part in parts], own, op=op, direct=self._direct
            )
            for own, parts in zip(outputs.staged, input_tensors, strict=True)
        )

    def reduce_scatter_tensor_coalesced(
        self, output_tensors: Sequence[Tensor], input_tensors: Sequence[Tensor], opts: Any
    ) -> Work:
        parts = [_split(_source(whole), self.size()) for whole in input_tensors]
        return self.reduce_scatter(output_tensors, parts, opts)

    def alltoall_base(
        self,
        output_buffer: Tensor,
        input_buffer: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any,
    ) -> Work:
        outputs = _Outputs([output_buffer])
        sent = _split(_source(input_buffer), self.size(), input_split_sizes)
        received = _split(outputs.staged[0], self.size(), output_split_sizes)
        return outputs.after([self.group.alltoall(sent, received, direct=self._direct)])

    def broadcast(self, tensor_list: Sequence[Tensor], opts: Any) -> Work:
        outputs = _Outputs(tensor_list)
        return outputs.after(
            self.group.broadcast(array, opts.rootRank, direct=self._direct)
            for array in outputs.staged
        )

    def barrier(self, opts: Any) -> Work:
        return _Outputs([]).after([self.group.barrier()])

    def send(self, tensors: Sequence[Tensor], dst_rank: int, tag: int) -> Work:
        return _Outputs([]).after(
            self.group.send(_on_host(tensor), dst_rank, tag=tag) for tensor in tensors
        )

    def recv(self, tensors: Sequence[Tensor], src_rank: int, tag: int) -> Work:
        outputs = _Outputs(tensors, _on_host)
        return outputs.after(self.group.recv(array, src_rank, tag=tag) for array in outputs.staged)
