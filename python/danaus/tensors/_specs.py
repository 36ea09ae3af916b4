"""All that the controller knows of a tensor, and finding that out by watching a call.

The call is watched on fake tensors in the controller or, where that cannot work, on real ones in
a proc.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import torch


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    storage_bytes: int
    conjugate: bool = False
    negative: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> Spec:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError("a distributed tensor cannot be sparse, nested or quantized")
        return Spec(
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            tensor.dtype,
            tensor.device,
            tensor.untyped_storage().nbytes(),
            tensor.is_conj(),
            tensor.is_neg(),
        )

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Spec:
        strides = tuple(prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
        return Spec(tuple(shape), strides, 0, dtype, device, prod(shape) * dtype.itemsize)

    def zeros(self) -> torch.Tensor:
        length = self.storage_bytes // self.dtype.itemsize
        memory = torch.zeros(length, dtype=self.dtype, device=self.device)
        tensor = memory.as_strided(self.shape, self.strides, self.offset)
        tensor = tensor.conj() if self.conjugate else tensor
        return torch._neg_view(tensor) if self.negative else tensor

    def has_strides_of(self, tensor: torch.Tensor) -> bool:
        axes = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return 0 in self.shape or all(size == 1 or ours == its for size, ours, its in axes)

    def arrange(self, tensor: torch.Tensor) -> torch.Tensor:
        """The controller allows views by the strides that it knows, so those must be true."""
        if self.has_strides_of(tensor):
            return tensor
        arranged = self.zeros()
        # An expanded axis has one element of memory.
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        arranged[once].copy_(tensor[once])
        return arranged

    def __str__(self) -> str:
        return f"{self.dtype} of shape {list(self.shape)} on {self.device}"


class Result(NamedTuple):
    """`memory` is the index of the input that it is a view of. Higher numbers name new memory."""

    spec: Spec
    memory: int


class Observer:
    """Made before a call, and asked afterwards."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._inputs = inputs
        self._versions = [tensor._version for tensor in inputs]
        self._storages = [tensor.untyped_storage() for tensor in inputs]

    def result(self, tensor: torch.Tensor) -> Result:
        spec, storage = Spec.of(tensor), tensor.untyped_storage()
        for index, known in enumerate(self._storages):
            if known._cdata == storage._cdata:
                return Result(spec, index)
        self._storages.append(storage)
        return Result(spec, len(self._storages) - 1)

    def results(self, tensors: Iterable[torch.Tensor]) -> tuple[Result, ...]:
        return tuple(map(self.result, tensors))

    def written(self) -> tuple[int, ...]:
        pairs = zip(self._inputs, self._versions, strict=True)
        return tuple(i for i, (tensor, version) in enumerate(pairs) if tensor._version != version)
