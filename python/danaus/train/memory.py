"""Whether a run fits in this host's memory."""

from collections.abc import Iterator
from pathlib import Path

from danaus.errors import UsageError
from danaus.train.settings import Settings

_FLOAT = 4
# What a trainer holds of its own besides tensors, and what all share with their template.
_PROCESS = 60 << 20
_TEMPLATE = 400 << 20


def check_fit(settings: Settings) -> None:
    """Raises UsageError, with the sum, if this host's part of the run needs too much memory."""
    preset = settings.preset
    weights = preset.parameters * _FLOAT
    saved_by_token = preset.layers * (10 * preset.width + 4 * preset.ffn) + 3 * preset.vocabulary
    each = {
        "weights": weights,
        "gradients and sync buffers": (3 if settings.sync == "ddp" else 5) * weights,
        "AdamW": 2 * weights,
        "activations": settings.microbatch_tokens * saved_by_token * _FLOAT,
        "processes": settings.ranks * _PROCESS,
    }
    once = 3 * weights + _TEMPLATE
    replicas: float = settings.replicas
    if not settings.is_one_machine:
        replicas = settings.berths_per_host(settings.replicas) / settings.hosts_per_replica
    needed, there = int(replicas * sum(each.values())) + once, available()
    if needed > there:
        terms = " + ".join(f"{_gib(size)} {name}" for name, size in each.items())
        raise UsageError(
            f"{settings.model} does not fit in memory: {replicas:g} replicas x ({terms}) "
            f"+ {_gib(once)} libraries and a checkpoint = {_gib(needed)} GiB, "
            f"and {_gib(there)} GiB is available"
        )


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
