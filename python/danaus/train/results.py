"""What trainers hand to the controller, which imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    step: int
    digest: str
    """The SHA-256 of this replica's full weights."""


@dataclass(frozen=True)
class Export:
    eval_loss: float
    sample: str
