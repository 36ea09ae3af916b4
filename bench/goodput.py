"""Committed tokens a second under SIGKILLs, as a share of the same system's with no faults.

A machine's speed drifts by more than the targets allow, so each run alternates stretches with
kills and without. A stretch with kills is a whole number of periods, each of which begins with one.
A kill is left out if it would take the last holder of the state, or if nothing is training yet,
which only ever spares the baselines.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import training
from report import Row, show
from training import Run


@dataclass(frozen=True)
class Goodput:
    share: float
    kills: int
    full_commits: float

    def __str__(self) -> str:
        return f"{self.share:.1%} ({self.kills} kills)"


def _measure(run: Run, period: float, periods: int, turns: int, quiet: float) -> Goodput:
    calm, stormy, seconds, kills = [run.steady(quiet / 2)], [], 0.0, 0
    for turn in range(turns):
        start = time.time()
        for index in range(periods):
            kills += run.kill_a_trainer() is not None
            time.sleep(max(0, start + (index + 1) * period - time.time()))
        end = time.time()
        calm.append(run.steady(quiet if turn < turns - 1 else quiet / 2))
        stormy += [commit for commit in run.commits(start) if commit.t <= end]
        seconds += end - start
    rate = sum(commit.tokens for commit in stormy) / seconds
    full = sum(len(commit.replicas) == training.REPLICAS for commit in stormy)
    return Goodput(rate / training.tokens_a_second(*calm), kills, full / max(len(stormy), 1))


def _baseline(run: Run) -> tuple[Goodput, Goodput]:
    return _measure(run, 2, 8, turns=1, quiet=6), _measure(run, 15, 2, turns=1, quiet=6)


def rows() -> Iterator[Row]:
    with training.danaus() as run:
        often = _measure(run, 2, 3, turns=6, quiet=4)
        seldom = _measure(run, 15, 1, turns=5, quiet=8)
        discarded = sum(event["microbatches"] for event in run.events("work_discarded"))
    with training.torchft("tiny") as run:
        torchft = _baseline(run)
    with training.torchrun("tiny", checkpoint_every=10) as run:
        torchrun = _baseline(run)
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
