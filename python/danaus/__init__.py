"""Meshes of supervised actors, and training that does not stop for a fault."""

__version__ = "0.1.0"
