"""Whether a run fits in this host's memory, and its GPUs'."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from danaus import _gpu
from danaus._gpu import masks, survey
from danaus.errors import UsageError
from danaus.train.settings import Settings

_FLOAT, _HALF = 4, 2
# What a trainer holds of its own besides tensors, and what all share with their template.
_PROCESS = 60 << 20
_TEMPLATE = 400 << 20
# The driver's context and the libraries' kernels, on the host and again on the GPU.
_DRIVER = 1 << 30


def check_fit(settings: Settings) -> None:
    """Raises UsageError, with the sum, if this host's part of the run needs too much memory."""
    weights = settings.preset.parameters * _FLOAT
    replicas: float = settings.replicas
    if not settings.is_one_machine:
        replicas = settings.berths_per_host(settings.replicas) / settings.hosts_per_replica
    if gpus := _gpu_memories():
        _check_gpus(settings, round(replicas * settings.ranks), gpus)
        each = {"copies for a heal": 2 * 3 * weights, "processes": settings.ranks * _DRIVER}
    else:
        each = _tensors(settings, _FLOAT) | {"processes": settings.ranks * _PROCESS}
    once = 3 * weights + _TEMPLATE
    needed, there = int(replicas * sum(each.values())) + once, available()
    if needed > there:
        raise UsageError(
            f"{settings.model} does not fit in memory: {replicas:g} replicas x ({_terms(each)}) "
            f"+ {_gib(once)} libraries and a checkpoint = {_gib(needed)} GiB, "
            f"and {_gib(there)} GiB is available"
        )


def _tensors(settings: Settings, activation: int) -> dict[str, int]:
    """What one replica holds, in all its ranks together."""
    preset = settings.preset
    weights = preset.parameters * _FLOAT
    layer = 10 * preset.width + 4 * preset.ffn
    saved = preset.layers * preset.width + layer if preset.recomputes else preset.layers * layer
    by_token = saved * activation + 3 * preset.vocabulary * _FLOAT
    return {
        "weights": weights,
        "gradients and sync buffers": (3 if settings.sync == "ddp" else 5) * weights,
        "AdamW": 2 * weights,
        "activations": settings.microbatch_tokens * by_token,
    }


def _gpu_memories() -> list[int]:
    """Of each GPU that the trainers will use."""
    platform = _gpu.platform()
    if platform == "cpu":
        return []
    if (built := _gpu.torch_platform()) != platform:
        raise UsageError(f"GPU_PLATFORM is {platform}, but torch was built for {built}")
    gpus = [device["memory"] for device in survey.devices(masks.mended())]
    if not gpus and os.environ.get("GPU_PLATFORM"):
        raise UsageError(f"GPU_PLATFORM is {platform}, but there is no GPU: try danaus doctor")
    return gpus


def _check_gpus(settings: Settings, procs: int, gpus: list[int]) -> None:
    if settings.procs > len(gpus):
        raise UsageError(
            f"--procs {settings.procs} needs a GPU for each, and there are {len(gpus)}; "
            "GPU_PLATFORM=cpu trains without them"
        )
    each = {name: size // settings.ranks for name, size in _tensors(settings, _HALF).items()}
    each["driver"] = _DRIVER
    sharing = math.ceil(procs / len(gpus))
    if (needed := sharing * sum(each.values())) > min(gpus):
        raise UsageError(
            f"{settings.model} does not fit on a GPU: {sharing} procs x ({_terms(each)}) "
            f"= {_gib(needed)} GiB, and it has {_gib(min(gpus))} GiB"
        )


def _terms(sizes: dict[str, int]) -> str:
    return " + ".join(f"{_gib(size)} {name}" for name, size in sizes.items())


def available(root: Path = Path("/")) -> int:
    """Bytes: what the kernel can give, or the tightest limit of this process's cgroups."""
    fields = dict(line.split(":") for line in (root / "proc/meminfo").read_text().splitlines())
    return min([int(fields["MemAvailable"].split()[0]) * 1024, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            limit = _read(root / "sys/fs/cgroup" / controllers / level / name).strip()
            if limit.isdigit():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}"
