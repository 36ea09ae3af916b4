"""Plain tensors and DTensors, treated alike."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch


def derive_seed(*numbers: int) -> int:
    """A seed for torch's generators that is unrelated to that of any other numbers."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:8], "little")


def shard(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of `tensor`, outside autograd and sharing its memory."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return local.detach() if local.requires_grad else local


def sharding(tensor: torch.Tensor) -> Any:
    """A picklable account of how a DTensor is spread, or None for a plain tensor."""
    spread: Any = tensor
    if not hasattr(tensor, "_local_tensor"):
        return None
    return spread.device_mesh, spread.placements, spread.shape, spread.stride()


def sharded(local: torch.Tensor, how: Any) -> torch.Tensor:
    if how is None:
        return local
    from torch.distributed.tensor import DTensor

    mesh, placements, shape, stride = how
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: torch.Tensor) -> Any:
    """The shard as a buffer, which is a copy only if it is not contiguous in host memory."""
    local = shard(tensor)
    if not _is_addressable(local):
        local = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local)
    return local.as_strided([local.numel()], [1]).view(torch.uint8).numpy()


def from_bytes(data: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return data.view(dtype).view(shape) if len(data) else data.new_empty(shape, dtype=dtype)


class Landing:
    """Where a parcel's parts go: the first into `targets`, and the rest into new memory."""

    def __init__(self, targets: Sequence[torch.Tensor]) -> None:
        self._targets = [shard(target) for target in targets]
        self._parts: list[torch.Tensor] = []

    def allocate(self, sizes: Sequence[int]) -> list[Any]:
        self._parts = [
            self._targets[i]
            if i < len(self._targets) and self._fits(self._targets[i], size)
            else torch.empty(size, dtype=torch.uint8, device="cpu")
            for i, size in enumerate(sizes)
        ]
        return [bytes_of(part) for part in self._parts]

    @property
    def rest(self) -> list[torch.Tensor]:
        """The parts beyond the targets, as bytes."""
        return self._parts[len(self._targets) :]

    @property
    def last(self) -> torch.Tensor:
        return self._parts[-1]

    def settle(self) -> None:
        """Fills the targets that could not be written directly."""
        for target, part in zip(self._targets, self._parts, strict=False):
            if part is not target:
                target.copy_(from_bytes(part, target.dtype, target.shape))

    @staticmethod
    def _fits(target: torch.Tensor, size: int) -> bool:
        return target.nbytes == size and _is_addressable(target)
