"""Meshes of supervised actors, and training that does not stop for a fault."""

from danaus.config import (
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
)
from danaus.mesh import NDSlice, Shape

__version__ = "0.1.0"

__all__ = [
    "NDSlice",
    "Shape",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]
