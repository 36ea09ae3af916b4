"""Tensors and memoryviews as runs of bytes. This does not import torch."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from danaus import _rdma

if TYPE_CHECKING:
    import torch

Data: TypeAlias = "torch.Tensor | memoryview"


class Memory(NamedTuple):
    address: int
    size: int
    writable: bool
    # A view of our own, which the caller can neither release nor point elsewhere.
    keeper: Any
    gpu: torch.device | None = None

    def settle(self) -> None:
        """Waits for the kernels that the caller has queued, which no transfer is ordered with."""
        if self.gpu is not None:
            sys.modules["torch"].cuda.current_stream(self.gpu).synchronize()


def memory_of(data: Data) -> Memory:
    torch = sys.modules.get("torch")
    if isinstance(data, memoryview):
        _check_shape(tuple(data.shape or ()), data.contiguous)
        return Memory(_rdma.address_of(data), data.nbytes, not data.readonly, memoryview(data))
    if torch is not None and isinstance(data, torch.Tensor):
        return _of_tensor(data)
    raise TypeError(f"RDMA takes a torch tensor or a memoryview, not {type(data).__name__}")


def _check_shape(shape: tuple[int, ...], contiguous: bool) -> None:
    if len(shape) != 1 or not contiguous:
        found = "gaps between its elements" if len(shape) == 1 else f"the shape {shape}"
        raise ValueError(f"RDMA takes contiguous memory of one dimension, and this has {found}")
    if not shape[0]:
        raise ValueError("RDMA takes no empty memory")


def _of_tensor(tensor: torch.Tensor) -> Memory:
    if tensor.layout != sys.modules["torch"].strided or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"RDMA takes dense tensors on a CPU or GPU, not {tensor.layout} on {tensor.device}"
        )
    _check_shape(tuple(tensor.shape), tensor.is_contiguous())
    address, size, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
    if not address or tensor.storage_offset() * tensor.itemsize + size > storage.nbytes():
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own")
    if tensor.is_cuda and not _rdma.on_device(address):
        raise RuntimeError(f"Danaus cannot reach {tensor.device}: see `danaus doctor`")
    return Memory(address, size, True, storage, tensor.device if tensor.is_cuda else None)
