"""Where a run stands, worked out from its events alone."""

import bisect
import statistics
import time
from array import array
from collections import deque
from collections.abc import Iterable

from danaus.replicas.job import Event, Totals

_RECENT_COMMITS = 32


class Progress:
    def __init__(self, replicas: int, history: Iterable[Event] = ()) -> None:
        self.step = 0
        self.loss: float | None = None
        self.failures = 0
        self._steps, self._tokens = array("q", [0]), array("q", [0])
        for event in history:
            self._count(event)
        self.states = ["starting"] * replicas
        self.restarts = [0] * replicas
        self._began = time.time()
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_COMMITS)
        self._usual_gaps: deque[float] = deque(maxlen=_RECENT_COMMITS)
        self._members: set[int] = set()
        self._disturbed = False
        self._away_since: dict[int, float] = {}
        self._lost = self._away = 0.0

    @property
    def tokens_per_second(self) -> float:
        if len(self._recent) < 2:
            return 0.0
        seconds = self._recent[-1][0] - self._recent[0][0]
        return sum(tokens for _, tokens in list(self._recent)[1:]) / max(seconds, 1e-9)

    def totals(self) -> Totals:
        seconds = time.time() - self._began
        tokens = self._tokens[-1]
        return Totals(self.step, tokens, self.loss, self.failures, seconds, self._lost, self._away)

    def add(self, event: Event) -> None:
        kind, replica = event["event"], event.get("replica")
        if kind == "rollback":
            self._time_rollback(event["step"])
        self._count(event)
        if kind == "commit":
            self._time_commit(event)
        elif kind == "quorum":
            self._disturbed |= bool(self._members)
            self._members = set(event["replicas"])
        elif kind == "proc_failed" and replica is None:
            self._disturbed = True
        elif kind == "proc_failed" and replica is not None:
            self.states[replica] = "restarting"
            self.restarts[replica] += 1
            self._away_since.setdefault(replica, event["t"])
        elif kind in ("replica_left", "replica_waiting") and replica is not None:
            self.states[replica] = "no host"
            self._away_since.setdefault(replica, event["t"])
        elif kind == "proc_started" and replica in self._away_since:
            self.states[replica] = "healing"
        elif kind in ("given_up", "replica_finished") and replica is not None:
            self.states[replica] = "given up" if kind == "given_up" else "finished"

    def _count(self, event: Event) -> None:
        match event:
            case {"event": "commit", "step": int(step), "tokens": int(tokens)}:
                self.step, self.loss = step, event.get("loss")
                self._steps.append(step)
                self._tokens.append(self._tokens[-1] + tokens)
            case {"event": "rollback" | "resumed", "step": int(step)}:
                self.step = step
                kept = max(bisect.bisect_right(self._steps, step), 1)
                del self._steps[kept:], self._tokens[kept:]
            case {"event": "proc_failed"}:
                self.failures += 1

    def _time_rollback(self, step: int) -> None:
        if self._usual_gaps:
            undone = len(self._steps) - bisect.bisect_right(self._steps, step)
            self._lost += undone * statistics.median(self._usual_gaps)
            self._disturbed = True

    def _time_commit(self, commit: Event) -> None:
        now = commit["t"]
        if self._recent:
            gap = now - self._recent[-1][0]
            if not self._disturbed:
                self._usual_gaps.append(gap)
            elif self._usual_gaps:
                self._lost += max(0.0, gap - statistics.median(self._usual_gaps))
        self._disturbed = False
        self._recent.append((now, commit["tokens"]))
        for replica in commit["replicas"]:
            # News of a failure can overtake the replica's last commit.
            if self._away_since.get(replica, now) <= now and self.states[replica] != "finished":
                self._away += now - self._away_since.pop(replica, now)
                self.states[replica] = "training"
