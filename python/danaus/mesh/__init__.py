"""Shapes and slices, shared by meshes of hosts, procs, actors and values."""

from danaus.mesh._extent import Extent, Point
from danaus.mesh._shape import NDSlice, Shape
from danaus.mesh._trait import MeshTrait
from danaus.mesh._values import ValueMesh

__all__ = ["Extent", "MeshTrait", "NDSlice", "Point", "Shape", "ValueMesh"]
