"""What a run is asked to do, and what came of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from danaus.replicas.seat import Seat
from danaus.replicas.where import Where

Event = dict[str, Any]
Report = Callable[[Event], None]


class Work(Protocol):
    """One rank's part in a run. It is made anew in each incarnation."""

    def run(self) -> Any: ...


@dataclass(frozen=True)
class FaultPlan:
    kinds: tuple[str, ...] = ()
    every: float = 10.0
    most: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Job:
    title: str
    out: Path
    replicas: int
    procs: int
    """On each host of a replica."""
    work: Callable[[Seat, Report], Work]
    steps: int | None = None
    """With None the work is a script, which ends when it likes and keeps its own checkpoints."""
    has_checkpoint: Callable[[], bool] | None = None
    closing: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each way in which the steps can end, the methods to call on one finished replica."""
    preload: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    min_replicas: int = 1
    join_timeout: float = 60.0
    hang_timeout: float | None = None
    faults: FaultPlan = FaultPlan()
    where: Where = field(default_factory=Where)
    check_host: Callable[[], None] | None = None
    """Runs on each worker's host, and raises UsageError if the work cannot be done there."""
    key_file: str | None = None
    """The key that the workers hold."""
    tensorboard: bool = False

    @property
    def ranks(self) -> int:
        return self.procs * self.where.hosts_per_replica


@dataclass(frozen=True)
class Failure:
    """The first cause of an incarnation's end."""

    cause: str
    rank: int = 0
    traceback: str | None = None


@dataclass(frozen=True)
class Totals:
    steps: int
    tokens: int
    loss: float | None
    failures: int
    seconds: float
    seconds_lost: float
    """How much later than usual the commits around faults came."""
    seconds_away: float
    """How long failed replicas took to contribute again, summed."""


@dataclass(frozen=True)
class Outcome:
    totals: Totals
    results: dict[int, Any]
    """What `run` returned in rank 0 of each replica that finished."""
    closing: dict[str, Any]
    """What each of the job's closing methods returned in rank 0; None if it raised."""
    errors: tuple[str, ...]
    signal: int | None

    @classmethod
    def of_nothing(cls, *errors: str, signal: int | None = None) -> "Outcome":
        """For a run that ended before it had hosts."""
        return cls(Totals(0, 0, None, 0, 0.0, 0.0, 0.0), {}, {}, errors, signal)
