"""Chooses when a run suffers a fault, of which kind, and where."""

import random
from collections.abc import Collection
from dataclasses import dataclass

from danaus.replicas.job import FaultPlan


@dataclass(frozen=True)
class Fault:
    kind: str
    replica: int | None
    rank: int


class Injector:
    """One fault at a time, and never in the last holder of the state."""

    def __init__(self, plan: FaultPlan, ranks: int) -> None:
        self._plan, self._ranks = plan, ranks
        self._random = random.Random(plan.seed)
        self._kinds: list[str] = []
        self._count = 0
        self._last_at = 0.0
        self._due_at: float | None = None
        self._pending: Fault | None = None

    def committed(self, now: float) -> None:
        if self._due_at is None and now > self._last_at:
            self._due_at = now + self._plan.every

    def failed(self, replica: int | None) -> None:
        """A replica failed, or with None the Lighthouse."""
        if self._pending and self._pending.replica == replica:
            self._pending = None

    def due_at(self) -> float | None:
        spent = not self._plan.kinds or self._count == self._plan.most
        return None if spent or self._pending else self._due_at

    def choose(self, holders: Collection[int], now: float) -> Fault | None:
        """None while the next fault would take the last holder."""
        if not self._kinds:
            # Each kind comes once before any comes again.
            self._kinds = self._random.sample(self._plan.kinds, len(self._plan.kinds))
        if self._kinds[-1] != "lighthouse" and len(holders) < 2:
            return None
        kind = self._kinds.pop()
        replica = None if kind == "lighthouse" else self._random.choice(sorted(holders))
        self._pending = Fault(kind, replica, self._random.randrange(self._ranks))
        self._count += 1
        self._last_at, self._due_at = now, None
        return self._pending
