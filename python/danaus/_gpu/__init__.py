"""Which GPUs a process has, and where its tensors are. Importing this loads no torch or driver."""

import functools
import os
import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from danaus import _device, _link
from danaus.errors import UsageError

if TYPE_CHECKING:
    import torch

# What each driver opens. Under WSL it is the last.
DEVICE_FILES = {"cuda": ("/dev/nvidiactl", "/dev/dxg"), "rocm": ("/dev/kfd", "/dev/dxg")}


@functools.cache
def torch_platform() -> str | None:
    """What torch was built for, found without importing it: cuda, rocm or cpu. None if absent."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return "rocm" if build.get("hip") else "cuda" if build.get("cuda") else "cpu"


def present() -> list[str]:
    """The platforms whose driver is in this machine's kernel."""
    return [name for name, files in DEVICE_FILES.items() if any(map(os.path.exists, files))]


def platform() -> str:
    """What GPU_PLATFORM says, or else what this machine and its torch have in common."""
    if chosen := os.environ.get("GPU_PLATFORM"):
        if chosen not in ("cpu", *DEVICE_FILES):
            raise UsageError(f"GPU_PLATFORM must be cuda, rocm or cpu, not {chosen!r}")
        return chosen
    return next((name for name in present() if torch_platform() in (None, name)), "cpu")


def open_driver() -> "_device.Driver":
    """Lets torch map its own libraries first: a second copy of one would break it."""
    if torch_platform() in DEVICE_FILES:
        import torch  # noqa: F401
    return _device.open()


def network() -> dict[str, str]:
    """Keeps NCCL and RCCL, which ask no peer for a key, to the interface that the run uses."""
    address = _link.interface()
    name = _link.interface_name(address) if address else "lo"
    return {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", f"={name}")}


def holds(tensor: "torch.Tensor") -> bool:
    """Whether it is on a GPU of either vendor."""
    return tensor.is_cuda


def place_of(tensor: "torch.Tensor") -> tuple[int, int]:
    """The tensor's GPU, and the driver's handle for this thread's current stream there."""
    import torch

    if not holds(tensor):
        raise ValueError(f"the tensor is not on the CPU or a GPU, but on {tensor.device}")
    return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream


def settle(tensor: "torch.Tensor") -> None:
    """Waits for all that is queued on the tensor's GPU, on any stream and by any thread."""
    import torch

    if holds(tensor):
        torch.cuda.synchronize(tensor.device)
