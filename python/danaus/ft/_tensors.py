"""Plain tensors and DTensors, treated alike."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from danaus import _gpu
from danaus.ft import _staging

_ROW_BYTES = 16384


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
    return _as_bytes(local).numpy()


def _as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


def buffers_of(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """As `bytes_of` for each, from any thread, and at the full speed of a GPU's link."""
    shards = [shard(tensor) for tensor in tensors]
    movable = [_staging.is_movable(local) for local in shards]
    copies = iter(_staging.download(list(itertools.compress(shards, movable))))
    buffers = []
    for local, moved in zip(shards, movable, strict=True):
        if not moved:
            _gpu.settle(local)
        buffers.append(bytes_of(next(copies) if moved else local))
    return buffers


def witness_of(tensor: torch.Tensor) -> Any:
    """A buffer that changes if the shard does. A GPU sums its rows, so that little leaves it."""
    local = shard(tensor)
    if not _staging.is_movable(local):
        return bytes_of(local)
    data = _as_bytes(local)
    if data.storage_offset() % torch.int32.itemsize:
        data = data.clone()
    rows = len(data) // _ROW_BYTES
    words = data[: rows * _ROW_BYTES].view(torch.int32).view(rows, _ROW_BYTES // 4)
    sums = words.sum(1, dtype=torch.int32)
    return bytes_of(torch.cat([_as_bytes(sums), data[rows * _ROW_BYTES :]]))


def from_bytes(data: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return data.view(dtype).view(shape) if len(data) else data.new_empty(shape, dtype=dtype)


class Landing:
    """Where a parcel's parts go: the first into `targets`, and the rest into new memory."""

    def __init__(self, targets: Sequence[torch.Tensor]) -> None:
        self._targets = [shard(target) for target in targets]
        self._parts: list[torch.Tensor] = []
        # The indices of the parts that wait on the host for a GPU's tensor.
        self._staged: list[int] = []

    def allocate(self, sizes: Sequence[int]) -> list[Any]:
        self._parts = []
        fitting = {
            i: target
            for i, (target, size) in enumerate(zip(self._targets, sizes, strict=False))
            if target.nbytes == size
        }
        places = {i: target for i, target in fitting.items() if _is_addressable(target)}
        self._staged = [i for i, target in fitting.items() if _staging.is_movable(target)]
        room = _staging.room_for([fitting[i] for i in self._staged])
        places.update(zip(self._staged, room, strict=True))
        self._parts = [
            places[i] if i in places else torch.empty(size, dtype=torch.uint8, device="cpu")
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
        staged = set(self._staged)
        _staging.upload([self._targets[i] for i in staged], [self._parts[i] for i in staged])
        for i, (target, part) in enumerate(zip(self._targets, self._parts, strict=False)):
            if part is not target and i not in staged:
                target.copy_(from_bytes(part, target.dtype, target.shape))
