"""What one SIGKILL costs, of a trainer or of the Lighthouse, beside a restart by torchrun."""

import bisect
import random
import statistics
import time
from collections.abc import Iterator

import training
from report import Row, show
from training import Kill, Run

TRAINER_KILLS = 20
LIGHTHOUSE_KILLS = 10
TORCHRUN_KILLS = 3

_moments = random.Random(0)


def _wait_for_any_moment(run: Run, step: float) -> None:
    run.settle()
    time.sleep(_moments.uniform(0, step))


def _longest_gap(run: Run, killed: float) -> float:
    """Of the gap that the kill falls in and the next, since a victim may have voted already.

    A step that torchrun only repeats counts as a commit here.
    """
    run.wait(lambda: run.events("commit")[-2]["t"] > killed)
    times = [commit["t"] for commit in run.events("commit")]
    first = bisect.bisect(times, killed)
    return max(times[first] - times[first - 1], times[first + 1] - times[first])


def _time_to_contribute(run: Run, kill: Kill) -> float:
    def contributions() -> list[training.Commit]:
        # The first commit may hold a vote that it gave before it died.
        return [c for c in run.commits(kill.t)[1:] if kill.replica in c.replicas]

    return run.wait(contributions)[0].t - kill.t


def _torchrun_gap() -> tuple[float, float]:
    with training.torchrun("tiny", checkpoint_every=10) as run:
        step = training.median_step(run.steady(4))
        gaps = []
        for _ in range(TORCHRUN_KILLS):
            _wait_for_any_moment(run, step)
            gaps.append(_longest_gap(run, run.wait(run.kill_a_trainer).t))
        return statistics.median(gaps), step


def _in_steps(seconds: float, step: float) -> str:
    return f"{seconds / step:.1f} steps ({seconds * 1000:,.0f} ms)"


def rows() -> Iterator[Row]:
    gaps, returns, lighthouse_gaps = [], [], []
    with training.danaus() as run:
        step = training.median_step(run.steady(4))
        for _ in range(TRAINER_KILLS):
            _wait_for_any_moment(run, step)
            kill = run.wait(run.kill_a_trainer)
            gaps.append(_longest_gap(run, kill.t))
            returns.append(_time_to_contribute(run, kill))
        for _ in range(LIGHTHOUSE_KILLS):
            _wait_for_any_moment(run, step)
            (pid,) = run.wait(lambda: run.pids("lighthouse")).values()
            lighthouse_gaps.append(_longest_gap(run, run.kill(pid)))
        step = training.median_step(run.commits())
    gap, back, lighthouse_gap = map(statistics.median, (gaps, returns, lighthouse_gaps))
    yield Row(
        f"Gap between commits across a SIGKILL (`tiny`, median of {TRAINER_KILLS})",
        f"Danaus {_in_steps(gap, step)}; torchrun {_in_steps(*_torchrun_gap())}",
        "at most 2 median steps",
        gap <= 2 * step,
    )
    yield Row(
        "From SIGKILL until that replica contributes again",
        f"{_in_steps(back, step)}; the slowest {_in_steps(max(returns), step)}",
        "at most 8 median steps",
        back <= 8 * step,
    )
    yield Row(
        f"Gap in commits when the Lighthouse is killed (median of {LIGHTHOUSE_KILLS})",
        _in_steps(lighthouse_gap, step),
        "at most 8 median steps",
        lighthouse_gap <= 8 * step,
    )


if __name__ == "__main__":
    show(rows())
