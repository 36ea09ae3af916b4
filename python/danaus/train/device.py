"""What a trainer computes on, and in which type."""

import os
import sys

import torch

from danaus import _gpu
from danaus._gpu import masks
from danaus.errors import UsageError
from danaus.ft._buckets import DEFAULT_BUCKET_BYTES
from danaus.replicas import Seat

CPU = torch.device("cpu")
# Each bucket costs two rounds through the host, which on a GPU's links is worth this much data.
_GPU_BUCKET_BYTES = 128 << 20


def take(seat: Seat, exact: bool) -> torch.device:
    """Makes this process's GPU current, if it has one. No GPU is hidden for that, so it works in a
    spare whose driver has started already."""
    if _gpu.platform() == "cpu":
        return CPU
    os.environ.update(masks.mended() | _gpu.network())
    if not torch.cuda.is_available():
        if chosen := os.environ.get("GPU_PLATFORM"):
            raise UsageError(f"GPU_PLATFORM is {chosen}, but torch finds no GPU: try danaus doctor")
        print("torch finds no GPU, so this trains on the CPU: try danaus doctor", file=sys.stderr)
        return CPU
    if exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", seat.host_index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def precision(device: torch.device) -> torch.dtype:
    """Of the forward and backward passes. Weights, gradients and moments are always fp32."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def bucket_bytes(device: torch.device) -> int:
    return DEFAULT_BUCKET_BYTES if device == CPU else _GPU_BUCKET_BYTES
