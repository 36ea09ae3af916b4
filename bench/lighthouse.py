"""What the Lighthouse costs for each member and step, and how long a vote takes."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from danaus._quorum import Lighthouse, Member
from report import Row, show

PROGRAM = Path(__file__).resolve().parents[1] / "build/dev/lighthouse_scale"
SIZES = (100, 1000, 10_000)
MEMBER_STEPS = 1_000_000
TURNS = 5
MEASURES = (("CPU", "ns"), ("bytes to and from members", "B"), ("bytes saved", "B"))


def simulate(members: int, steps_a_death: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [members, MEMBER_STEPS // members, steps_a_death, f"{folder}/state"]
        output = subprocess.check_output([PROGRAM, *map(str, arguments)], text=True)
    return [float(figure) for figure in output.split()]


def scale_rows(case: str, steps_a_death: int) -> Iterator[Row]:
    turns = [[simulate(members, steps_a_death) for members in SIZES] for _ in range(TURNS)]
    for column, (measure, unit) in enumerate(MEASURES):
        figures = [
            statistics.median(turn[size][column] for turn in turns) for size in range(len(SIZES))
        ]
        yield Row(
            f"Lighthouse {measure}, each member and step, {case} (no sockets)",
            ", ".join(
                f"{figure:.0f} {unit} at {members:,}"
                for figure, members in zip(figures, SIZES, strict=True)
            ),
            "flat within a factor of 2",
            max(figures) <= 2 * min(figures),
        )


def decision_seconds(replicas: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        key_file = f"{folder}/key"
        lighthouse = Lighthouse(replicas=replicas, state_file=f"{folder}/state", key_file=key_file)
        stack.callback(lighthouse.close)
        members = [
            Member(lighthouse.address, replica=replica, incarnation=1, key_file=key_file)
            for replica in range(replicas)
        ]
        for member in members:
            stack.callback(member.close)
            member.enter(microbatches=1)
        plans = [member.next_plan() for member in members]
        samples = []
        for _ in range(steps):
            start = time.perf_counter()
            for member, plan in zip(members, plans, strict=True):
                member.vote(plan)
            plans = [member.next_plan() for member in members]
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)


def rows() -> Iterator[Row]:
    yield from scale_rows("no faults", 0)
    yield from scale_rows("a death and a join every 10 steps", 10)
    yield Row(
        "From four members' votes to their next plans, over TLS, with a state file",
        f"{decision_seconds(4, 2000) * 1e6:.0f} µs",
    )


if __name__ == "__main__":
    show(rows())
