"""RDMA ports, and the limits on locked and shared memory."""

import mmap
import os
import resource
import shutil
from collections.abc import Iterator

from danaus import _link
from danaus._doctor import Finding

_ENOUGH = 1 << 30
_TRIAL_BYTES = 64 << 20


def examine() -> Iterator[Finding]:
    from danaus.rdma import _probe

    report = _probe.report()
    for nic in report["nics"]:
        subject, detail = f"nic {nic['name']}", f"{nic['link']}, {nic['gigabits']:g} Gbit/s"
        if nic["state"] == "works":
            yield Finding(subject, "ok", detail, facts=nic)
        else:
            advice = "See ibv_devinfo: the port must be active, and under RoCE have an address."
            yield Finding(subject, "warning", f"{detail}: {nic['state']}", advice, nic)
    facts = {"backend": report["backend"]}
    if report["reason"] is None:
        yield Finding("rdma", "ok", "a trial read over libibverbs has worked", facts=facts)
    else:
        path = "go over TCP" if report["backend"] == "tcp" else "are turned off"
        yield Finding(
            "rdma", "absent", f"{report['reason']}; transfers between hosts {path}", facts=facts
        )
    yield _locked_memory(matters=bool(report["nics"]))
    yield _shared_memory()


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= _ENOUGH else f"{size / 2**20:.3g} MiB"


def _locked_memory(matters: bool) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("locked memory", "ok", "unlimited", facts={"bytes": None})
    if not matters:
        detail = f"{_size(limit)}, which only RDMA would need more of"
        return Finding("locked memory", "ok", detail, facts={"bytes": limit})
    advice = (
        "RDMA locks all that it moves. Lift the limit: ulimit -l unlimited, LimitMEMLOCK=infinity "
        "for slurmd, or the capability IPC_LOCK in a container."
    )
    return Finding("locked memory", "warning", _size(limit), advice, {"bytes": limit})


def _shared_memory() -> Finding:
    """Danaus's own is in memory files. NCCL and torch's data loaders use /dev/shm."""
    try:
        with open(_link.memory_file("danaus-doctor"), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, _TRIAL_BYTES)
            mmap.mmap(file.fileno(), _TRIAL_BYTES).close()
    except OSError as error:
        advice = "Allow memfd_create, and lift the limits on memory and file size (ulimit -f)."
        return Finding("shared memory", "failed", f"a memory file: {error.strerror}", advice)
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    detail = f"memory files work, and /dev/shm has {_size(free)} free"
    if free >= _ENOUGH:
        return Finding("shared memory", "ok", detail, facts={"bytes": free})
    advice = (
        "NCCL and RCCL need more. Give a container --shm-size=1g, or a pod an emptyDir of medium "
        "Memory at /dev/shm."
    )
    return Finding("shared memory", "warning", detail, advice, {"bytes": free})
