"""Carrying state between a GPU and the host, through pinned memory.

Pinning is slower than copying, so memory that has been used is kept until `release`.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from danaus import _device, _gpu

# Less is not worth pinning, since freeing it waits for the device.
_LEAST_PINNED = 1 << 20
_ALIGNMENT = 256

_lock = threading.Lock()
# Finalizers add to it without the lock, which the collector may have interrupted the holder of.
_idle: deque[Any] = deque()


def is_movable(tensor: torch.Tensor) -> bool:
    """Whether its bytes lie in a GPU's memory just as they are to be read."""
    return (
        _gpu.holds(tensor) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    )


def room_for(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Bytes on the host for each of a GPU's tensors."""
    if not tensors:
        return []
    padded = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
    *starts, size = itertools.accumulate(padded, initial=0)
    whole = _borrow(_gpu.place_of(tensors[0])[0], size)
    return [whole[at : at + tensor.nbytes] for at, tensor in zip(starts, tensors, strict=True)]


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    copies = room_for(tensors)
    _carry(copies, tensors, tensors)
    return copies


def upload(tensors: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> None:
    _carry(tensors, copies, tensors)


def release() -> None:
    with _lock:
        _idle.clear()


def _carry(
    targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], on_gpu: Sequence[torch.Tensor]
) -> None:
    """Waits for the kernels queued so far, on any stream. Later ones run beside the copies."""
    for tensor in {tensor.device: tensor for tensor in on_gpu}.values():
        _gpu.settle(tensor)
    for target, source in zip(targets, sources, strict=True):
        if target.nbytes != source.nbytes:
            raise ValueError(f"{source.nbytes} bytes cannot fill a tensor of {target.nbytes}")
        _device.copy(target.data_ptr(), source.data_ptr(), target.nbytes)


def _borrow(device: int, size: int) -> torch.Tensor:
    import numpy

    pinned = _pin(device, size) if size >= _LEAST_PINNED else None
    if pinned is None:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    whole = numpy.frombuffer(pinned, numpy.uint8)
    weakref.finalize(whole, _idle.append, pinned)
    return torch.from_numpy(whole)


def _pin(device: int, size: int) -> Any:
    with _lock:
        if fitting := [idle for idle in list(_idle) if memoryview(idle).nbytes >= size]:
            pinned = min(fitting, key=lambda idle: memoryview(idle).nbytes)
            _idle.remove(pinned)
            return pinned
    try:
        return _device.Pinned(device, size)
    except (MemoryError, OSError):
        # Copies to ordinary memory work too, at the speed of the processor.
        return None
