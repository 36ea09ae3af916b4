"""The variables that hide GPUs from a process, within those that its scheduler has set.

On ROCm they stack: ROCR_VISIBLE_DEVICES picks among the machine's GPUs, and then HIP_ or
CUDA_VISIBLE_DEVICES among those. The first is always left alone.
"""

import itertools
import os
from collections.abc import Sequence

from danaus import _gpu
from danaus._gpu import survey


def mended() -> dict[str, str]:
    """Masks that show every GPU that the scheduler meant this process to have."""
    platform = _gpu.platform()
    allowed = _allowed(platform) if platform == "rocm" else None
    return {} if allowed is None else _masks(platform, allowed)


def narrowed(first: int, count: int) -> dict[str, str]:
    """Masks that show `count` of the allowed GPUs from the `first`, going round if they run out."""
    platform = _gpu.platform()
    if platform == "cpu":
        return {}
    allowed = _allowed(platform)
    if allowed is None:
        allowed = [str(index) for index in range(len(survey.devices()))]
    places = range(first, first + min(count, len(allowed)))
    return _masks(platform, [allowed[place % len(allowed)] for place in places])


def _allowed(platform: str) -> list[str] | None:
    """In the terms of the inner mask. None if nothing is hidden."""
    inner = _read("CUDA_VISIBLE_DEVICES")
    if platform == "cuda":
        return inner
    if os.environ.get("HIP_VISIBLE_DEVICES"):
        inner = _read("HIP_VISIBLE_DEVICES")
    outer = _read("ROCR_VISIBLE_DEVICES")
    # Slurm gives all of them the same numbers, which stacked would leave other GPUs, or none.
    if outer is not None and inner in (None, outer):
        return [str(index) for index in range(len(outer))]
    return inner


def _read(variable: str) -> list[str] | None:
    """As the drivers do, it stops at the first entry that names no GPU, such as -1."""
    if (text := os.environ.get(variable)) is None:
        return None
    entries = (entry.strip() for entry in text.split(","))
    return list(itertools.takewhile(lambda e: e.isdecimal() or e[:4] in ("GPU-", "MIG-"), entries))


def _masks(platform: str, gpus: Sequence[str]) -> dict[str, str]:
    names = ["CUDA_VISIBLE_DEVICES"] + ["HIP_VISIBLE_DEVICES"] * (platform == "rocm")
    # To HIP, an empty mask hides nothing.
    return dict.fromkeys(names, ",".join(gpus) or "-1")
