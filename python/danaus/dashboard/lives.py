"""What became of each replica: its incarnations, and where the time of each recovery went."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from danaus.dashboard.commits import Commits

# A replica is called the slowest only if it stands out by this much.
_SLOWER = 1.05


@dataclass
class Life:
    incarnation: int
    started: float
    ranks: dict[int, tuple[str, int]] = field(default_factory=dict)
    """Each one's host and pid."""
    heal: tuple[float, float] | None = None
    contributed: float | None = None
    ended: float = math.inf
    fate: str = ""
    """The replica's state after the end."""
    fault: float | None = None
    """When the fault that ended it was injected."""


class Replica:
    def __init__(self, number: int) -> None:
        self.number = number
        self.lives: list[Life] = []
        self.failures = self.heals = 0
        self.busy: float | None = None
        """Seconds of its own work in each commit, lately."""

    def start(self, incarnation: int, at: float) -> Life:
        last = self.lives[-1] if self.lives else None
        if last is None or last.incarnation != incarnation or last.ended <= at:
            self.end(at, "down")
            self.lives.append(Life(incarnation, at))
        return self.lives[-1]

    def end(self, at: float, fate: str) -> None:
        if self.lives:
            last = self.lives[-1]
            last.ended, last.fate = min(last.ended, at), fate

    def settle(self, commits: Commits) -> None:
        for life in self.lives:
            if life.contributed is None:
                life.contributed = commits.first_with(self.number, life.started, life.ended)

    def lane(self, now: float) -> list[tuple[float, float, str]]:
        """Each state with its beginning and end."""
        changes = [change for life in self.lives for change in _changes(life)]
        spans = pairwise([*changes, (now, "")])
        return [(round(a, 3), round(b, 3), state) for (a, state), (b, _) in spans if a < b]

    @property
    def state(self) -> str:
        return [*_changes(self.lives[-1])][-1][1] if self.lives else "starting"

    def recovery(self, index: int) -> dict[str, float] | None:
        """Seconds by phase, from the end of a life to the next contribution. None until then."""
        failed = self.lives[index]
        later = self.lives[index + 1 : index + 10]
        back = next((life for life in later if life.contributed is not None), None)
        if back is None or back.contributed is None:
            return None
        began, healed = back.heal or (back.contributed, back.contributed)
        marks = {
            "detect": failed.ended,
            "restart": back.started,
            "start up": began,
            "heal": healed,
            "first step": back.contributed,
        }
        phases, at = {}, failed.ended if failed.fault is None else failed.fault
        for name, mark in marks.items():
            phases[name], at = round(max(0.0, mark - at), 4), max(at, mark)
        return phases


def _changes(life: Life) -> Iterator[tuple[float, str]]:
    at = life.started
    yield at, "starting"
    if life.heal:
        yield (at := max(at, life.heal[0])), "healing"
    trains = life.heal[1] if life.heal else life.contributed
    if trains is not None:
        yield (at := max(at, trains)), "training"
    if life.fate:
        yield max(at, life.ended), life.fate


def slowest(replicas: list[Replica]) -> dict[str, Any] | None:
    timed = sorted((r.busy, r.number) for r in replicas if r.busy)
    if len(timed) < 2:
        return None
    (busy, number), median = timed[-1], timed[(len(timed) - 1) // 2][0]
    return {"replica": number, "ratio": busy / median} if busy > median * _SLOWER else None
