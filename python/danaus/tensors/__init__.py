"""Tensors that live on the procs of a mesh, and are used from one script like local ones.

Within `with procs.activate():`, torch runs on each proc. The controller knows only shapes, so it
runs ahead; data moves between procs, and comes to the controller only when it is fetched.
"""

from danaus.tensors._activation import get_active_mesh, no_mesh
from danaus.tensors._compile import compile
from danaus.tensors._engine import coalescing
from danaus.tensors._errors import RemoteException
from danaus.tensors._fetch import fetch_shard, inspect, show
from danaus.tensors._gradients import grad_function, grad_generator
from danaus.tensors._moves import reduce, reduce_, slice_mesh, to_mesh
from danaus.tensors._remote import call_on_shard_and_fetch, remote
from danaus.tensors._streams import Stream, get_active_stream
from danaus.tensors._tensor import Tensor

__all__ = [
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
]
