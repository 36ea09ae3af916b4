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
    from danaus.tensors import RemoteException as RemoteException
    from danaus.tensors import Stream as Stream
    from danaus.tensors import Tensor as Tensor
    from danaus.tensors import call_on_shard_and_fetch as call_on_shard_and_fetch
    from danaus.tensors import coalescing as coalescing
    from danaus.tensors import compile as compile
    from danaus.tensors import fetch_shard as fetch_shard
    from danaus.tensors import get_active_mesh as get_active_mesh
    from danaus.tensors import get_active_stream as get_active_stream
    from danaus.tensors import grad_function as grad_function
    from danaus.tensors import grad_generator as grad_generator
    from danaus.tensors import inspect as inspect
    from danaus.tensors import no_mesh as no_mesh
    from danaus.tensors import reduce as reduce
    from danaus.tensors import reduce_ as reduce_
    from danaus.tensors import remote as remote
    from danaus.tensors import show as show
    from danaus.tensors import slice_mesh as slice_mesh
    from danaus.tensors import to_mesh as to_mesh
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
    # Without the names of distributed tensors, which need torch.
    __all__ = list(_HOMES)
    _HOMES |= dict.fromkeys(
        (
            "RemoteException",
            "Stream",
            "Tensor",
            "call_on_shard_and_fetch",
            "coalescing",
            "compile",
            "fetch_shard",
            "get_active_mesh",
            "get_active_stream",
            "grad_function",
            "grad_generator",
            "inspect",
            "no_mesh",
            "reduce",
            "reduce_",
            "remote",
            "show",
            "slice_mesh",
            "to_mesh",
        ),
        "tensors",
    )

    # Names load on first use, so that importing one part of Danaus does not import the others.
    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
