"""Distributed tensors: how fast small operations are issued, and what a training step pays.

Usage: tensors.py [operations | step]
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cloudpickle
import torch

import danaus
from danaus._collective import Group
from danaus.actor import Actor, ProcMesh, endpoint, this_host
from danaus.train.model import llama
from danaus.train.presets import PRESETS
from report import Row, medians, show

BENCH = Path(__file__).resolve().parent
PROGRAM = BENCH / "tensors_program.py"
COMMANDS = {
    "Danaus": [sys.executable, "-m", "danaus", "run", "--compat", PROGRAM],
    "Monarch": [BENCH.parent / "scripts/peer-env", "monarch", "python", PROGRAM],
}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
SMALL = PRESETS["small"]
TURNS = 3
RUN_SECONDS = 600


def operations() -> Row:
    local: list[float] = []

    def turn(side: str, program: subprocess.Popen[str]) -> float:
        print(file=program.stdin, flush=True)
        for line in program.stdout:
            if line.startswith("RESULTS "):
                distributed, eager = map(float, line.split()[1:])
                local.append(eager)
                return distributed
        raise RuntimeError(f"{side} ended with status {program.wait()}")

    with ExitStack() as stack:
        sides = {}
        for side, command in COMMANDS.items():
            program = subprocess.Popen(
                ["timeout", str(RUN_SECONDS), *command],
                env=os.environ | ONE_THREAD,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            measure = partial(turn, side, stack.enter_context(program))
            try:
                measure()
                sides[side] = measure
            except RuntimeError:
                if side == "Danaus":
                    raise
        seconds = medians(sides, TURNS)

    title = "Small operations a second, issued to 4 procs and run"
    figures = [f"{side} {1 / each:,.0f}" for side, each in seconds.items()]
    eager = f"local eager torch {1 / statistics.median(local):,.0f}"
    if "Monarch" not in seconds:
        return Row(title, f"{figures[0]}; Monarch could not run; {eager}", "3x Monarch")
    times = seconds["Monarch"] / seconds["Danaus"]
    return Row(title, f"{'; '.join(figures)} ({times:.1f}x); {eager}", "3x Monarch", times >= 3)


class Training:
    """The same code on both sides. Each proc starts from its own weights, which costs the same."""

    def __init__(self, average: Callable[[torch.Tensor], object]) -> None:
        self.model = llama(SMALL, SMALL.seq_len)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), SMALL.lr)
        self.average = average

    def step(self) -> torch.Tensor:
        tokens = torch.randint(SMALL.vocabulary, (SMALL.batch_size, SMALL.seq_len))
        loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        for weight in self.model.parameters():
            self.average(weight.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class Trainer(Actor):
    def __init__(self) -> None:
        self.group = group = Group()
        self.training = Training(lambda t: group.allreduce(t, t, op="avg", inline=True).wait())

    @endpoint
    def address(self) -> str:
        return self.group.address

    @endpoint
    def join(self, addresses: list[str]) -> None:
        self.group.configure(1, addresses)

    @endpoint
    def step(self) -> float:
        return self.training.step().item()


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_steps(procs: ProcMesh) -> dict[str, float]:
    trainers = procs.spawn("trainers", Trainer)
    trainers.join.call(list(trainers.address.call().get().values())).get()
    with procs.activate():
        training = Training(lambda gradient: gradient.reduce_("dp", "avg"))

    def as_tensors() -> None:
        with procs.activate():
            loss = training.step()
        for fetch in [danaus.fetch_shard(loss, dp=rank) for rank in range(len(procs))]:
            fetch.get()

    sides = {
        "tensors": partial(timed, as_tensors),
        "actors": partial(timed, lambda: trainers.step.call().get()),
    }
    medians(sides, 1)
    return medians(sides, TURNS)


def step() -> Row:
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    preload = ["danaus.tensors", llama.__module__]
    procs = this_host().spawn_procs({"dp": 2}, preload=preload, env=ONE_THREAD)
    try:
        seconds = compare_steps(procs)
    finally:
        procs.stop().get()
    ratio = seconds["tensors"] / seconds["actors"]
    return Row(
        "A data-parallel step of `small` on 2 procs",
        f"distributed tensors {seconds['tensors']:.2f} s; actors {seconds['actors']:.2f} s "
        f"({ratio:.2f}x)",
        "at most 1.1x",
        ratio <= 1.1,
    )


MEASURES = {"operations": operations, "step": step}


def rows() -> Iterator[Row]:
    return (measure() for measure in MEASURES.values())


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= MEASURES.keys():
        sys.exit(__doc__)
    show(MEASURES[name]() for name in sys.argv[1:] or MEASURES)
