"""Reading what all the procs of a mesh hold."""

import torch

from danaus import fetch_shard, no_mesh
from danaus.actor import Point


def shards(tensor):
    """In the order of the mesh's ranks."""
    extent = tensor.mesh.extent
    fetches = [fetch_shard(tensor, dict(Point(rank, extent))) for rank in range(extent.nelements)]
    return [fetch.get() for fetch in fetches]


def values(tensor):
    return [shard.tolist() for shard in shards(tensor)]


def assert_close(actual, expected, **tolerances):
    with no_mesh.activate():
        torch.testing.assert_close(actual, expected, **tolerances)


def ranks(mesh):
    return mesh.rank_tensor(list(mesh.sizes))
