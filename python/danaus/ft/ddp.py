"""Modules whose gradients are averaged across replicas while backward runs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from danaus.ft.manager import Manager
from danaus.ft.process_group import ProcessGroupDummy


class _UsedParameters(ProcessGroupDummy):
    """Torch's DDP all-reduces only its map of used parameters here.

    If that stayed local, a replica would ignore the gradient of a parameter that only others used.
    """

    def __init__(self, manager: Manager) -> None:
        super().__init__(0, 1)
        self._manager = manager

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work:
        return self._manager.allreduce(tensors[0], reduce_op=dist.ReduceOp.SUM)


class _Buckets:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._waiting: list[tuple[Future[Tensor], Tensor]] = []

    def reduce(self, bucket: GradBucket) -> Future[Tensor]:
        """Waits only at the last bucket: until then a fault costs nothing but a second try."""
        if bucket.index() == 0:
            self._waiting.clear()
        future: Future[Tensor] = Future()
        self._waiting.append((future, bucket.buffer()))
        work = self._manager.allreduce(bucket.buffer())
        if bucket.is_last():
            work.wait()
            for waiting, buffer in self._waiting:
                waiting.set_result(buffer)
        return future


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Torch's DDP, with its buckets reduced by `manager`. Buffers are not synchronised."""

    def __init__(self, manager: Manager, module: nn.Module, **kwargs: Any) -> None:
        # Looking for unused parameters keeps torch from rebuilding the buckets, whose layout must
        # be the same on a newcomer as on a veteran.
        kwargs.update(find_unused_parameters=True, init_sync=False)
        super().__init__(module, process_group=_UsedParameters(manager), **kwargs)
        self.register_comm_hook(_Buckets(manager), _Buckets.reduce)


class PureDistributedDataParallel(nn.Module):
    """One all-reduce for each parameter. All replicas must use the same ones in the same order."""

    def __init__(self, manager: Manager, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        unfinished: list[dist.Work] = []

        def finish() -> None:
            while unfinished:
                unfinished.pop().wait()

        def reduce(parameter: Tensor) -> None:
            if parameter.grad is not None:
                unfinished.append(manager.allreduce(parameter.grad))
                torch.autograd.Variable._execution_engine.queue_callback(finish)

        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(reduce)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
