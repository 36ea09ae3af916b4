"""Linear layers on oneDNN, for AMD processors, where torch's default BLAS leaves AVX-512 unused."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


@functools.cache
def _kernel() -> Any:
    return torch.ops.mkldnn._linear_pointwise.default


def _multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`"""
    result: torch.Tensor = _kernel()(left, right, None, "none", [], "")
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return _multiply(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, weight = context.saved_tensors
        of_weight = _multiply(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T)
        return _multiply(gradient, weight.T), of_weight


product: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _Product.apply


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return product(input, self.weight)


@functools.cache
def pays() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )


def use_onednn(model: torch.nn.Module) -> None:
    """For the model's linear layers that have no bias."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.bias is None:
            module.__class__ = _Linear
