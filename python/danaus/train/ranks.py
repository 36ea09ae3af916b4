"""The processes of one replica, and how a tensor is sharded among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from danaus.replicas import Seat
from danaus.train.device import CPU

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    mesh: DeviceMesh | None = None
    """None in a replica of one process, which needs neither Gloo nor FSDP2."""
    device: torch.device = CPU

    @classmethod
    def connect(cls, seat: Seat, device: torch.device = CPU) -> "Ranks":
        if seat.ranks == 1:
            return cls(device=device)
        store = dist.TCPStore(
            seat.store_host,
            seat.store_port,
            seat.ranks,
            is_master=seat.rank == 0,
            wait_for_workers=False,
            master_listen_fd=seat.store_fd,
            use_libuv=False,
        )
        backend = "gloo" if device == CPU else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.ranks)
        return cls(seat.rank, seat.ranks, init_device_mesh(device.type, (seat.ranks,)), device)

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.mesh is not None:
            dist.all_reduce(tensor)

    def ask_first(self, question: Callable[[], _Answer]) -> _Answer:
        """Rank 0's answer, so that all act on the same one."""
        answers: list[Any] = [question() if self.rank == 0 else None]
        if self.mesh is not None:
            dist.broadcast_object_list(answers)
        return cast(_Answer, answers[0])

    def share_of(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's rows, as FSDP2 deals them out."""
        rows = -(-len(whole) // self.count)
        return whole[self.rank * rows : (self.rank + 1) * rows]


def shard(tensor: torch.Tensor) -> torch.Tensor:
    """The part of `tensor` that this process holds, as a plain tensor on the same memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gathers the shards. All ranks must call it."""
    with torch.no_grad():
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def sharded_like(parameter: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """Gives `part`, which has the shape of the parameter's shard, the same place in a whole."""
    if not isinstance(parameter, DTensor):
        return part
    return DTensor.from_local(
        part,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
