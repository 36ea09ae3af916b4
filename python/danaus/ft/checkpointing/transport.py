"""What all checkpoint transports have in common."""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Generic, TypeVar

T = TypeVar("T")


class CheckpointTransport(ABC, Generic[T]):
    """Moves any tree of tensors, DTensors and picklable objects. Ranks are replicas' ranks."""

    @abstractmethod
    def metadata(self) -> str:
        """What a receiver must be told to reach this sender."""

    @abstractmethod
    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta
    ) -> None:
        """May go on sending until `disallow_checkpoint` returns."""

    @abstractmethod
    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> T: ...

    def disallow_checkpoint(self) -> None:
        """Says that the state is about to change."""

    def shutdown(self, wait: bool = True) -> None:
        """Stops serving."""
