"""Runs replicas under supervision: what `danaus train` and `danaus launch` have in common."""

from danaus.replicas.seat import Seat

__all__ = ["Seat"]
