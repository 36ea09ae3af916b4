"""One rank of one replica, from its start to the end of the run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from danaus.replicas import Seat
from danaus.train.settings import Settings

PRELOAD = ("danaus.train.trainer",)
"""Modules for the template to import, so that a restarted trainer imports nothing."""


@dataclass(frozen=True)
class Result:
    step: int
    digest: str
    """The SHA-256 of this replica's full weights."""
    eval_loss: float | None = None
    sample: str | None = None
    """These two are set by rank 0 of a replica that wrote `model/`."""


def train(settings: Settings, seat: Seat, report: Callable[[dict[str, Any]], None]) -> Result:
    """Trains until the run ends or is stopped. `report` takes events, from any thread."""
    raise NotImplementedError
