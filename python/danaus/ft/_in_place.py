"""A step's in-place all-reduces. Each works on a copy until its result is asked for, so until
then it can be done again with other members."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from danaus.ft._c10d import ADDING
from danaus.ft._tensors import shard
from danaus.ft.process_group import ProcessGroup


@dataclass(eq=False)
class Request:
    tensor: Tensor
    op: Any
    quantize: bool
    copy: Tensor | None = None
    work: dist.Work | None = None


def _is_finite(tensor: Tensor) -> bool:
    # The sum needs no temporary, but may overflow.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


class InPlace:
    def __init__(self, pg: ProcessGroup) -> None:
        self._pg = pg
        self.pending: list[Request] = []
        # Fresh memory costs a page fault every 4 KiB, so copies are kept from the last step.
        self._spare: defaultdict[object, list[Tensor]] = defaultdict(list)
        self._older: dict[object, list[Tensor]] = {}
        self.reset()

    def reset(self) -> None:
        self.pending.clear()
        self._older, self._spare = self._spare, defaultdict(list)
        self.delivered = False
        """Whether the caller has been handed a result."""
        self.finite = True
        self.culprit = False
        """Whether it is this rank's input that is not finite."""

    def start(self, request: Request, participating: bool) -> None:
        local = shard(request.tensor).to_dense()
        spares = self._spare[_kind(local)] or self._older.get(_kind(local))
        copy = spares.pop() if spares else local.new_empty(local.shape)
        request.copy = copy.copy_(local) if participating else copy.zero_()
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.SUM if request.op in ADDING else request.op)
        if request.quantize:
            request.work = self._pg._allreduce_quantized([copy], options)
        else:
            request.work = self._pg.allreduce([copy], options)

    def deliver(self, last: Request, participants: int, participating: bool) -> None:
        """Waits for `last` and those before it, and hands over all of their results or none."""
        ready = self.pending[: self.pending.index(last) + 1]
        for request in ready:
            assert request.work is not None
            request.work.wait()
        del self.pending[: len(ready)]
        self.delivered = True
        for request in ready:
            local, result = shard(request.tensor), request.copy
            assert result is not None
            if request.op in ADDING and result.is_floating_point() and not _is_finite(result):
                self.finite = False
                self.culprit |= participating and not _is_finite(local.to_dense())
            averaged = request.op == dist.ReduceOp.AVG
            if local.is_sparse:
                dense = result / max(participants, 1) if averaged else result
                local.copy_(dense.to_sparse(local.sparse_dim()))
            elif averaged:
                torch.div(result, max(participants, 1), out=local)
            else:
                local.copy_(result)
            self._spare[_kind(result)].append(result)
            request.copy = request.work = None
