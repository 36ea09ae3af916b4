"""Committed tokens a second under SIGKILLs, as a share of the same system's with no faults.

A machine's speed drifts by more than the targets allow, so two runs of Danaus, one with kills and
one without, take short turns on it. A baseline's timeouts would expire in such pauses, so it has a
stretch with kills between two without. Each period of a run's own time begins with a kill.
A baseline is spared a kill that would take its last holder of the state, or if nothing is training.
"""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import training
from report import Row, show
from training import Commit, Run

TURN = 0.2
# The turn that begins with a kill holds the whole recovery, so that no timer runs out for free.
RECOVERY_TURN = 1.0


@dataclass(frozen=True)
class Goodput:
    share: float
    kills: int
    full_commits: float

    def __str__(self) -> str:
        return f"{self.share:.1%} ({self.kills} kills)"


@dataclass
class _Tally:
    seconds: float = 0.0
    kills: int = 0
    commits: list[Commit] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return sum(commit.tokens for commit in self.commits) / self.seconds

    def against(self, calm_rate: float) -> Goodput:
        full = sum(len(commit.replicas) == training.REPLICAS for commit in self.commits)
        return Goodput(self.rate / calm_rate, self.kills, full / max(len(self.commits), 1))


def _take_turns(victim: Run, other: Run, period: float, kills: int) -> tuple[_Tally, _Tally]:
    """Both runs are paused, and each has the machine for `kills` periods."""
    tallies = {victim: _Tally(), other: _Tally()}
    start = time.time()
    for periods in range(1, kills + 1):
        turns = [RECOVERY_TURN] + [TURN] * round((period - RECOVERY_TURN) / TURN)
        for index, (run, tally) in itertools.product(range(len(turns)), tallies.items()):
            due = periods * period - sum(turns[index + 1 :])
            began = time.monotonic()
            run.resume()
            if run is victim and index == 0:
                tally.kills += run.kill_a_trainer() is not None
            time.sleep(max(0, due - tally.seconds - (time.monotonic() - began)))
            run.pause()
            tally.seconds += time.monotonic() - began
    end = time.time()
    for run, tally in tallies.items():
        run.resume()
        run.settle()
        run.pause()
        tally.commits = [commit for commit in run.commits(start) if commit.t <= end]
    return tallies[victim], tallies[other]


def _ours(first: Run, second: Run, period: float, kills: int) -> Goodput:
    """Each run suffers half of the kills, so it does not matter if one is the faster."""
    halves = (
        _take_turns(first, second, period, kills // 2),
        _take_turns(second, first, period, kills // 2),
    )
    stormy, calm = (
        _Tally(a.seconds + b.seconds, a.kills + b.kills, a.commits + b.commits)
        for a, b in zip(*halves, strict=True)
    )
    if stormy.kills != kills:
        raise RuntimeError(f"only {stormy.kills} of {kills} kills found a victim")
    return stormy.against(calm.rate)


def _baseline(run: Run, period: float, kills: int) -> Goodput:
    before, stormy = run.steady(3), _Tally()
    start = time.time()
    for periods in range(1, kills + 1):
        stormy.kills += run.kill_a_trainer() is not None
        time.sleep(max(0, start + periods * period - time.time()))
    end = time.time()
    after = run.steady(3)
    stormy.seconds, stormy.commits = end - start, [c for c in run.commits(start) if c.t <= end]
    return stormy.against(training.tokens_a_second(before, after))


def rows() -> Iterator[Row]:
    with training.danaus() as first, training.danaus() as second:
        for run in (first, second):
            run.settle()
        for run in (first, second):
            run.pause()
        often, seldom = _ours(first, second, 2, kills=20), _ours(first, second, 15, kills=6)
        losses = first.events("work_discarded") + second.events("work_discarded")
        discarded = sum(event["microbatches"] for event in losses)
    with training.torchft("tiny") as run:
        torchft = _baseline(run, 2, kills=8), _baseline(run, 15, kills=2)
    with training.torchrun("tiny", checkpoint_every=10) as run:
        torchrun = _baseline(run, 2, kills=8), _baseline(run, 15, kills=2)
    for index, (period, ours, target) in enumerate([(2, often, 0.9), (15, seldom, 0.98)]):
        yield Row(
            f"Goodput, `tiny`, 4 replicas, a SIGKILL every {period} s",
            f"Danaus {ours}; torchft {torchft[index]}; torchrun {torchrun[index]}",
            f"{target:.0%}",
            ours.share >= target,
        )
    yield Row(
        "Commits that hold all four replicas, with a SIGKILL every 15 s",
        f"Danaus {seldom.full_commits:.1%}; torchft {torchft[1].full_commits:.1%}",
        "90%",
        seldom.full_commits >= 0.9,
    )
    yield Row(
        "Steps thrown away by survivors",
        f"{discarded} in {often.kills + seldom.kills} kills",
        "none",
        discarded == 0,
    )


if __name__ == "__main__":
    show(rows())
