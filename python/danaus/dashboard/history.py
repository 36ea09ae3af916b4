"""A run directory's events, read as they come."""

import contextlib
import json
import math
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from danaus import _journal
from danaus.dashboard.commits import MOST_REPLICAS, Commits
from danaus.dashboard.lives import Replica
from danaus.errors import UsageError
from danaus.replicas import journal
from danaus.replicas.job import Event
from danaus.replicas.views import sentence

_CHUNK_BYTES = 16 << 20
_MOST_NOTES = 200
_FATES = {
    "given_up": "given up",
    "replica_finished": "finished",
    "replica_left": "no host",
    "replica_waiting": "no host",
}
# What a damaged or foreign event may raise while it is taken in.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Failed:
    at: float
    event: Event
    life: int | None
    """The place of the life that it ended, among its replica's."""


class History:
    def __init__(self, out: Path) -> None:
        """Raises UsageError if there is no run that this version can read."""
        self.out, self._path = out, out / "events.jsonl"
        try:
            self._path.open("rb").close()
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{out} is not a run directory: it has no events.jsonl") from None
        except OSError as error:
            raise UsageError(f"cannot read {self._path}: {error.strerror}") from None
        journal.check_format(out)
        self._start_over()

    def _start_over(self) -> None:
        self.commits = Commits()
        self.replicas: dict[int, Replica] = {}
        self.failures: list[Failed] = []
        self.counts = Counter[str]()
        self.notes: deque[tuple[float, str]] = deque(maxlen=_MOST_NOTES)
        self.evaluations: list[tuple[float, float, float]] = []
        """Each one's time, step and loss."""
        self.procs: dict[tuple[str, object], Event] = {}
        """The latest start or failure of each process but the trainers, by role and place."""
        self.unreadable = 0
        self._latest = 0.0
        self._origin: float | None = None
        self._read = 0

    @property
    def seconds(self) -> float:
        return max(self._latest, self.commits.times[-1] if len(self.commits) else 0.0)

    def update(self) -> None:
        """Takes in the whole lines that are new. A last line that is cut off waits for its end."""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            if file.seek(0, 2) < self._read:
                self._start_over()
            file.seek(self._read)
            while text := file.read(_CHUNK_BYTES):
                used = self._take_lines(text)
                if not used and len(text) < _CHUNK_BYTES:
                    break
                self._read += used or len(text)
                file.seek(self._read)
        for replica in self.replicas.values():
            replica.settle(self.commits)

    def _take_lines(self, text: bytes) -> int:
        offset = 0
        while True:
            if self._origin is not None:
                before, (offset, columns) = offset, _journal.scan(text, offset, self._origin)
                if offset > before:
                    self.commits.extend(columns)
                    continue
            if (end := text.find(b"\n", offset)) < 0:
                return offset
            if line := text[offset:end].strip():
                try:
                    self._take(json.loads(line))
                except _DAMAGE:
                    self.unreadable += 1
            offset = end + 1

    def _take(self, event: Event) -> None:
        kind, now = event["event"], _number(event["t"])
        if self._origin is None or (kind, event.get("role")) == ("proc_started", "controller"):
            self._origin = now - self.seconds
            self.procs.clear()
            for replica in self.replicas.values():
                replica.end(self.seconds, "stopped")
        at = now - self._origin
        if kind in _FATES:
            self._replica(event).end(at, _FATES[kind])
        elif taker := getattr(self, f"_on_{kind}", None):
            taker(event, at)
        self._latest = max(self._latest, at)
        self.counts[kind] += 1
        if kind != "quorum" and (text := sentence(event)):
            self.notes.append((at, text))

    def _replica(self, event: Event) -> Replica:
        number = _slot(event["replica"])
        return self.replicas.setdefault(number, Replica(number))

    def _on_commit(self, event: Event, at: float) -> None:
        loss = math.nan if event.get("loss") is None else _number(event["loss"])
        mask = sum({1 << _slot(replica) for replica in event["replicas"]})
        self.commits.add(at, _number(event["step"]), _number(event["tokens"]), loss, mask)

    def _on_rollback(self, event: Event, at: float) -> None:
        step = _number(event["step"])
        self.commits.roll_back(step)
        self.evaluations = [each for each in self.evaluations if each[1] <= step]

    def _on_eval(self, event: Event, at: float) -> None:
        self.evaluations.append((at, _number(event["step"]), _number(event["eval_loss"])))

    def _on_proc_started(self, event: Event, at: float) -> None:
        if event["role"] == "trainer":
            life = self._replica(event).start(int(event.get("incarnation", 0)), at)
            life.ranks[int(event["rank"])] = str(event["host"]), int(event["pid"])
        else:
            self._note_proc(event)

    def _on_proc_failed(self, event: Event, at: float) -> None:
        life = None
        if event["role"] == "actor":
            # Each owner that does not handle a failure passes it to the next.
            if all(_first_cause(event) != _first_cause(f.event) for f in self.failures[-64:]):
                self.failures.append(Failed(at, event, None))
            return
        if event.get("replica") is not None:
            replica = self._replica(event)
            replica.failures += 1
            replica.end(at, "down")
            life = len(replica.lives) - 1 if replica.lives else None
        if event["role"] != "trainer":
            self._note_proc(event)
        self.failures.append(Failed(at, event, life))

    def _note_proc(self, event: Event) -> None:
        place = event["host"] if event["role"] == "agent" else event.get("replica")
        self.procs[event["role"], place] = event

    def _on_fault_injected(self, event: Event, at: float) -> None:
        if event["replica"] is not None and (lives := self._replica(event).lives):
            lives[-1].fault = at

    def _on_heal(self, event: Event, at: float) -> None:
        replica = self._replica(event)
        replica.heals += 1
        if replica.lives and replica.lives[-1].heal is None:
            replica.lives[-1].heal = at - _number(event["seconds"]), at

    def _on_pace(self, event: Event, at: float) -> None:
        busy = _number(event["seconds"]) - _number(event["waited"])
        self._replica(event).busy = busy / _number(event["commits"])


def _first_cause(event: Event) -> tuple[object, ...]:
    return event.get("pid"), event.get("cause"), event.get("traceback")


def _number(value: Any) -> float:
    if isinstance(value, str) or not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _slot(value: Any) -> int:
    if not isinstance(value, int) or not 0 <= value < MOST_REPLICAS:
        raise ValueError(value)
    return value
