"""Where each of a model's tensors lies in one flat buffer."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

Weights = torch.nn.Module | Mapping[str, torch.Tensor]

# What torch's allocators give, since kernels may choose their order of addition by alignment.
_ALIGNMENT = 512


class Entry(NamedTuple):
    names: tuple[str, ...]
    """Several if weights are tied."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{' = '.join(self.names)} ({self.dtype}, {list(self.shape)})"


def named_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    """The model's own objects, so that setting their data changes the model."""
    found = weights.state_dict(keep_vars=True) if isinstance(weights, torch.nn.Module) else weights
    for name, tensor in found.items():
        if hasattr(tensor, "_local_tensor"):
            raise TypeError(f"{name} is sharded: give a state dict of whole or of local tensors")
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            raise TypeError(f"{name} is not a dense tensor with data")
    return dict(found)


class Layout(NamedTuple):
    entries: tuple[Entry, ...]

    @staticmethod
    def of(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype | None = None) -> "Layout":
        """`dtype` replaces that of floating-point tensors."""
        ties: dict[object, list[str]] = {}
        for name, t in sorted(tensors.items()):
            memory = (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) if t.numel() else name
            ties.setdefault(memory, []).append(name)
        entries, start = [], 0
        for names in ties.values():
            tensor = tensors[names[0]]
            kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            size = tensor.numel() * kind.itemsize
            entries.append(Entry(tuple(names), kind, tuple(tensor.shape), start, start + size))
            start += -(-size // _ALIGNMENT) * _ALIGNMENT
        if not start:
            raise ValueError("there are no weights")
        return Layout(tuple(entries))

    def check(self, other: "Layout", complaint: str) -> None:
        if self == other:
            return
        ours, theirs = (
            {name: str(entry) for entry in layout.entries for name in entry.names}
            for layout in (self, other)
        )
        name = min(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n))
        found, expected = ours.get(name, "nothing"), theirs.get(name, "nothing")
        raise ValueError(f"{complaint}: the model has {found} in place of {expected}")


class Flat:
    """Memory for one version, on the device of the tensors if they share one."""

    def __init__(self, layout: Layout, tensors: Mapping[str, torch.Tensor]) -> None:
        devices = {tensor.device for tensor in tensors.values()}
        self.device = devices.pop() if len(devices) == 1 else torch.device("cpu")
        # Or the views would be barred from autograd, and from writes outside that mode.
        with torch.inference_mode(False):
            self.bytes = torch.zeros(layout.entries[-1].stop, dtype=torch.uint8, device=self.device)
            self.views = [
                self.bytes[entry.start : entry.stop].view(entry.dtype).view(entry.shape)
                for entry in layout.entries
            ]

    def settle(self) -> None:
        """Waits for the kernels that use this memory, since transfers follow no stream."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
