"""Runs programs written for Monarch and torchft on Danaus, with their imports unchanged."""

import os
import sys

from danaus.compat import _aliases

__all__ = ["install"]

_SHIMS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_shims")


def install() -> None:
    """Makes `import monarch` and `import torchft` give Danaus's own modules.

    It holds for this process, and for the procs and subprocesses that it starts afterwards.
    Raises RuntimeError if one of the real packages is already imported.
    """
    for name, ours in _aliases.PACKAGES.items():
        if name in sys.modules and sys.modules[name].__name__ != ours:
            raise RuntimeError(f"the real {name} is already imported: call install() before that")
    _aliases.activate()
    if _SHIMS not in sys.path:
        sys.path.insert(0, _SHIMS)
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if _SHIMS not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([_SHIMS, *(inherited if any(inherited) else ())])
