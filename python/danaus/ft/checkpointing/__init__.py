"""Sending a state dict from one replica to others. A Manager heals without being given one."""

from danaus.ft.checkpointing.http_transport import HTTPTransport
from danaus.ft.checkpointing.transport import CheckpointTransport

__all__ = ["CheckpointTransport", "HTTPTransport"]
