"""What a launch's template imports ahead of all restarts.

A driver reads its masks once, as it starts, and a replica's are set only in its own procs. So a
module that would start the driver is left for the script to import.
"""

import importlib
import os
import sys
from collections.abc import Sequence

from danaus import _device, _gpu
from danaus._gpu import masks

_VARIABLE = "_DANAUS_PRELOADS"


def environment(modules: Sequence[str]) -> dict[str, str]:
    return {_VARIABLE: ",".join(modules)}


def load() -> None:
    has_gpus = _gpu.platform() != "cpu"
    os.environ.update(masks.mended())
    for module in filter(None, os.environ.get(_VARIABLE, "").split(",")):
        # torch promises to start none, and is slow to import twice.
        if has_gpus and module != "torch" and _starts_driver(module):
            print(f"{module} is not preloaded, since it starts the GPUs' driver", file=sys.stderr)
        else:
            importlib.import_module(module)


def _starts_driver(module: str) -> bool:
    """Tries it in a child. Whatever else goes wrong there will do so again, where it is seen."""
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    started = False
    try:
        with open(os.devnull, "wb") as nowhere:
            for output in (1, 2):
                os.dup2(nowhere.fileno(), output)
        importlib.import_module(module)
        started = _device.in_use()
    finally:
        os._exit(started)
