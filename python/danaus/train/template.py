"""How to start trainers: what their template imports, and their environment."""

import os

from danaus.train.settings import Settings

PRELOAD = ("danaus.train.warm",)
"""Modules for the template to import, so that a restarted trainer imports nothing."""


def environment(settings: Settings) -> dict[str, str]:
    """Variables that libraries read when they load."""
    return {
        "OMP_NUM_THREADS": str(threads(settings)),
        # numpy would start threads at import, and a template must have none.
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }


def threads(settings: Settings) -> int:
    """For each trainer's kernels."""
    # A kernel's order of addition follows its thread count, so that must not follow the machine.
    if settings.exact:
        return 1
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    return max(1, len(os.sched_getaffinity(0)) // (settings.replicas * settings.procs))
