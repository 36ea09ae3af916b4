"""How to start trainers: what their template imports, and their environment."""

import os

from danaus.train.settings import Settings

PRELOAD = ("danaus._gpu.mend", "danaus.train.warm")
"""Modules for the template to import, so that a restarted trainer imports nothing."""


def environment(settings: Settings) -> dict[str, str]:
    """Variables that libraries read when they load."""
    # numpy would start threads at import, and a template must have none.
    variables = {"OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    if settings.hosts_per_replica == 1:
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    if settings.exact or _chosen_threads():
        variables["OMP_NUM_THREADS"] = str(threads(settings))
    return variables


def threads(settings: Settings) -> int:
    """For each trainer's kernels."""
    # A kernel's order of addition follows its thread count, so that must not follow the machine.
    return 1 if settings.exact else _chosen_threads() or 1


def _chosen_threads() -> int:
    """The user's choice. In a trainer that has none, the run has put a share of the cores here."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdecimal() else 0
