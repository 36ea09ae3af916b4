"""Meshes of supervised actors, and training that does not stop for a fault."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from danaus.config import clear_runtime_config as clear_runtime_config
    from danaus.config import configure as configure
    from danaus.config import configured as configured
    from danaus.config import get_global_config as get_global_config
    from danaus.config import get_runtime_config as get_runtime_config
    from danaus.mesh import Extent as Extent
    from danaus.mesh import NDSlice as NDSlice
    from danaus.mesh import Shape as Shape
else:
    _HOMES = {
        "Extent": "mesh",
        "NDSlice": "mesh",
        "Shape": "mesh",
        "clear_runtime_config": "config",
        "configure": "config",
        "configured": "config",
        "get_global_config": "config",
        "get_runtime_config": "config",
    }
    __all__ = list(_HOMES)

    # Names load on first use, so that importing one part of Danaus does not import the others.
    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
