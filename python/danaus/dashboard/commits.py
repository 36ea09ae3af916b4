"""A run's commits as columns, and the curves that are drawn from them."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

MOST_REPLICAS = 64
_POINTS = 400
# A point stands for several commits where there are enough, or rates would be all noise.
_COMMITS_A_POINT = 3
_SAMPLES = 20_000

Curves = dict[str, list[float | None]]


class Commits:
    """Times are seconds of running: the pause before a resumption is left out."""

    def __init__(self) -> None:
        self.times, self.steps, self.tokens, self.losses = (array("d") for _ in range(4))
        self.replicas = array("Q")
        """As masks."""
        self._undone: list[range] = []

    def __len__(self) -> int:
        return len(self.times)

    def extend(self, columns: Sequence[bytes]) -> None:
        *numbers, replicas = columns
        ours = (self.times, self.steps, self.tokens, self.losses)
        for column, more in zip(ours, numbers, strict=True):
            column.frombytes(more)
        self.replicas.frombytes(replicas)

    def add(self, time: float, step: float, tokens: float, loss: float, replicas: int) -> None:
        numbers = [array("d", [value]).tobytes() for value in (time, step, tokens, loss)]
        self.extend([*numbers, array("Q", [replicas]).tobytes()])

    def roll_back(self, step: float) -> None:
        first = len(self)
        while first and self.steps[first - 1] > step:
            first -= 1
        self._undone = [span for span in self._undone if span.start < first]
        self._undone.append(range(first, len(self)))

    def first_with(self, replica: int, after: float, before: float) -> float | None:
        """When the replica next contributed."""
        for index in range(bisect_left(self.times, after), bisect_right(self.times, before)):
            if self.replicas[index] >> replica & 1:
                return self.times[index]
        return None

    def standing_tokens(self) -> float:
        return self._standing(self.tokens, range(len(self)))

    def goodput(self) -> float | None:
        """Since the first commit."""
        usual = self._usual_rate()
        return self._rate(self._work(), range(1, len(self))) / usual if usual else None

    def recent_rate(self, commits: int = 32) -> float:
        return self._rate(self.tokens, range(max(1, len(self) - commits), len(self)))

    def curves(self) -> Curves:
        curves: Curves = {name: [] for name in ("t", "step", "loss", "rate", "goodput", "active")}
        usual, work = self._usual_rate(), self._work()
        for span in self._spans():
            losses = self.losses[span.start : span.stop]
            loss = sum(losses) / len(losses)
            if math.isnan(loss):
                loss = next((each for each in reversed(losses) if not math.isnan(each)), loss)
            timed = span.start > 0
            point = {
                "t": self.times[span[-1]],
                "step": self.steps[span[-1]],
                "loss": loss if math.isfinite(loss) else None,
                "rate": self._rate(self.tokens, span) if timed and work is self.tokens else None,
                "goodput": 100 * self._rate(work, span) / usual if timed and usual else None,
                "active": min(map(int.bit_count, set(self.replicas[span.start : span.stop]))),
            }
            for name, value in point.items():
                curves[name].append(value if value is None else round(value, 5))
        return curves

    def _spans(self) -> list[range]:
        """The first commit alone, since no rate leads up to it, then runs of equal length."""
        count = len(self)
        length = max(math.ceil(count / _POINTS), min(_COMMITS_A_POINT, 1 + count // 50))
        later = [range(start, min(start + length, count)) for start in range(1, count, length)]
        return [range(1), *later] if count else []

    def _work(self) -> Sequence[float]:
        """A script that counts no tokens is measured in the steps of its replicas."""
        if not len(self) or self.tokens[-1]:
            return self.tokens
        return array("B", map(int.bit_count, self.replicas))

    def _standing(self, work: Sequence[float], span: range) -> float:
        undone = (work[max(u.start, span.start) : min(u.stop, span.stop)] for u in self._undone)
        return sum(work[span.start : span.stop]) - sum(map(sum, undone))

    def _rate(self, work: Sequence[float], span: range) -> float:
        seconds = self.times[span[-1]] - self.times[span.start - 1] if span else 0
        return self._standing(work, span) / seconds if seconds > 0 else 0.0

    def _usual_rate(self) -> float:
        """Work a second between commits that follow each other with the most replicas in both."""
        masks, steps = self.replicas, self.steps
        sampled = range(1, len(self), 1 + len(self) // _SAMPLES)
        calm = [i for i in sampled if masks[i] == masks[i - 1] and steps[i] > steps[i - 1]]
        most = max((masks[i].bit_count() for i in calm), default=0)
        full = [i for i in calm if masks[i].bit_count() == most]
        seconds = sum(self.times[i] - self.times[i - 1] for i in full)
        work = sum(self.tokens[i] if self.tokens[-1] else most for i in full)
        return work / seconds if seconds > 0 else 0.0
