"""Tokens a second and memory with no faults, beside plain DDP and torchft."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import psutil

import training
from danaus.train.presets import PRESETS
from report import Row, medians, show

MIB = 1 << 20


def _speed(start: Callable[[str], AbstractContextManager[training.Run]]) -> Callable[[], float]:
    def measure() -> float:
        with start("tiny") as run:
            return training.tokens_a_second(run.steady(6))

    return measure


def _danaus(model: str) -> AbstractContextManager[training.Run]:
    return training.danaus("--model", model)


def _speed_and_memory(started: AbstractContextManager[training.Run]) -> tuple[float, float]:
    """The memory is the mean, over the trainers, of each one's peak PSS during a step."""
    with started as run:
        commits = run.steady(16, settle=2)
        trainers = [psutil.Process(pid) for pid in run.pids("trainer").values()]
        samples, end = [], time.monotonic() + training.median_step(commits)
        while time.monotonic() < end:
            samples.append([trainer.memory_full_info().pss for trainer in trainers])
        peaks = map(max, zip(*samples, strict=True))
        return training.tokens_a_second(commits), statistics.mean(peaks) / MIB


def _compare(model: str, ours: float, peer: str, theirs: float, how: str = "") -> Row:
    return Row(
        f"Tokens a second with no faults, `{model}`, beside {peer}{how}",
        f"Danaus {ours:,.0f}; {peer} {theirs:,.0f} ({ours / theirs:.2f} times)",
        f"at least {peer}'s",
        ours >= theirs,
    )


def rows() -> Iterator[Row]:
    sides = {"Danaus": _danaus, "plain DDP": training.torchrun, "torchft": training.torchft}
    sides["the same loop"] = training.torchfts_loop_on_danaus
    tiny = medians({name: _speed(start) for name, start in sides.items()}, turns=2)
    for peer in ("plain DDP", "torchft"):
        yield _compare("tiny", tiny["Danaus"], peer, tiny[peer])
    yield _compare("tiny", tiny["the same loop"], "torchft", tiny["torchft"], " in the same loop")
    speed, memory = _speed_and_memory(_danaus("small"))
    plain_speed, plain_memory = _speed_and_memory(training.torchrun("small"))
    yield _compare("small", speed, "plain DDP", plain_speed)
    allowed = plain_memory + 2 * 4 * PRESETS["small"].parameters / MIB
    yield Row(
        "Memory of a trainer (peak PSS, `small`)",
        f"Danaus {memory:,.0f} MiB; plain DDP {plain_memory:,.0f} MiB",
        f"at most plain DDP's plus two copies of its gradients ({allowed:,.0f} MiB)",
        memory <= allowed,
    )


if __name__ == "__main__":
    show(rows())
