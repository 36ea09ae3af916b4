"""Reductions in 8 bits an element, with one fp32 scale for each 256 elements."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from danaus.ft._c10d import ADDING, reduce_op_of
from danaus.ft._work import Work
from danaus.ft.process_group import ProcessGroup


def allreduce_quantized(
    tensors: Sequence[Tensor], opts: Any, process_group: ProcessGroup, sync_stream: object = None
) -> dist.Work:
    """Sums or averages fp32, bf16 or fp16 tensors in place. `opts` may be a ReduceOp."""
    op = reduce_op_of(opts)
    if op not in ADDING:
        raise NotImplementedError(f"only SUM and AVG can be quantized, not {op.name}")
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = op
    return process_group._allreduce_quantized(list(tensors), options)


def reduce_scatter_quantized(
    output: Tensor,
    inputs: Sequence[Tensor],
    opts: Any,
    process_group: ProcessGroup,
    sync_stream: object = None,
) -> dist.Work:
    """Gives each member its share of the rows of each reduced input, one input after another.

    Rows are padded with zeros to a multiple of the group's size.
    """
    size, rank = process_group.size(), process_group.rank()
    rows = [-(-len(tensor) // size) for tensor in inputs]
    padded = [
        torch.cat([tensor.detach(), tensor.new_zeros(each * size - len(tensor), *tensor.shape[1:])])
        for tensor, each in zip(inputs, rows, strict=True)
    ]
    shares = [tensor.view(size, -1)[rank] for tensor in padded]
    if output.numel() != (needed := sum(share.numel() for share in shares)):
        raise ValueError(f"the output must have {needed} elements, not {output.numel()}")
    work = allreduce_quantized(padded, opts, process_group)

    def finish() -> None:
        work.wait()
        output.detach().copy_(torch.cat(shares).view_as(output))

    return Work(output, finish, work.is_completed)
