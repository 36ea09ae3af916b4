"""One program on Danaus and on Monarch, its twin on Ray, and what the machine allows.

Usage: actors.py [--quick] [SIDE...], where a side is danaus, monarch or ray.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from actors_measures import IN_FLIGHT
from report import Row, show

BENCH = Path(__file__).resolve().parent
ROOT = BENCH.parent
PROGRAM = BENCH / "actors_program.py"
COMMANDS = {
    "danaus": [sys.executable, "-m", "danaus", "run", "--compat", PROGRAM, "--wide"],
    "monarch": [ROOT / "scripts/peer-env", "monarch", "python", PROGRAM],
    "ray": [ROOT / "scripts/peer-env", "ray", "python", BENCH / "actors_ray.py"],
}
TURNS = 3
RUN_SECONDS = 600
# An idle proc may use this share of one core.
IDLE_CPU = 1e-4

Results = dict[str, float]


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


class Measure(NamedTuple):
    """Less is better in each. The targets are how many times less than Monarch's and Ray's."""

    key: str
    title: str
    targets: tuple[float, float] | None
    write: Callable[[float], str] = duration


MEASURES = [
    Measure("sync", "Round trip of an empty call, sync endpoint", (5, 10)),
    Measure("async", "The same, async endpoint", (5, 10)),
    Measure("awaited", "The same, awaited under `asyncio.run`", None),
    Measure(
        "in flight",
        "Calls a second, 1,000 in flight",
        (5, 20),
        lambda seconds: f"{IN_FLIGHT / seconds:,.0f}",
    ),
    Measure("mesh", "One call to 16 procs", (3, 10)),
    Measure("start", "From `spawn_procs` to the first reply of 16 procs", (5, 5)),
    Measure("cold start", "A program's first proc, with the runtime's own start", None),
    Measure("array", "A 64 MiB array as an argument", (3, 1.5)),
    Measure("pss", "Memory (PSS) of an idle proc", (2, 2), lambda size: f"{size / 2**20:.1f} MiB"),
]
FLOORS = {
    "socket_round_trip": "Floor: a round trip between two C processes, by socket",
    "polling_round_trip": "Floor: the same, polling shared memory",
    "polling_16_procs": "Floor: a round of 16 C processes that only poll a counter",
    "polling_160_procs": "Floor: the same, of 160",
    "call": "Floor: a call through Danaus's C API",
    "memcpy_64_mib": "Floor: `memcpy` of 64 MiB",
}


def run(side: str, flags: Sequence[str]) -> Results:
    """Raises RuntimeError, with the last line of output, if the side does not finish."""
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = ["timeout", str(RUN_SECONDS), *COMMANDS[side], *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    for line in done.stdout.splitlines():
        if line.startswith("RESULTS "):
            return json.loads(line.removeprefix("RESULTS "))
    last = done.stderr.strip().rpartition("\n")[2]
    raise RuntimeError(f"{side} ended with status {done.returncode}: {last}")


def compare(measure: Measure, results: dict[str, Results]) -> Row:
    ours = results["danaus"][measure.key]
    peers = {side: results[side][measure.key] for side in ("monarch", "ray") if side in results}
    figures = [f"Danaus {measure.write(ours)}"]
    figures += [f"{s.title()} {measure.write(v)} ({v / ours:.1f}x)" for s, v in peers.items()]
    if measure.targets is None:
        return Row(measure.title, "; ".join(figures))
    targets = dict(zip(("monarch", "ray"), measure.targets, strict=True))
    met = all(value / ours >= targets[side] for side, value in peers.items()) if peers else None
    target = ", ".join(f"{times:g}x {side.title()}" for side, times in targets.items())
    return Row(measure.title, "; ".join(figures), target, met)


def floors() -> Iterator[Row]:
    output = subprocess.check_output([ROOT / "build/dev/floor", *FLOORS], text=True)
    for name, seconds in map(str.split, output.splitlines()):
        yield Row(FLOORS[name], duration(float(seconds)))


def rows(sides: Sequence[str] = tuple(COMMANDS), flags: Sequence[str] = ()) -> Iterator[Row]:
    samples: dict[str, list[Results]] = {side: [] for side in ("danaus", *sides)}
    for _ in range(1 if flags else TURNS):
        for side in list(samples):
            try:
                samples[side].append(run(side, flags))
            except RuntimeError as error:
                if side == "danaus":
                    raise
                del samples[side]
                yield Row(f"{side.title()} could not run", str(error))
    results = {
        side: {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
        for side, turns in samples.items()
    }
    yield from (compare(measure, results) for measure in MEASURES)

    ours = results["danaus"]
    idle = "; ".join(f"{side.title()} {of['idle cpu']:.3%}" for side, of in results.items())
    yield Row("CPU of an idle proc", idle, "none measurable", ours["idle cpu"] < IDLE_CPU)
    growth = ours["wide mesh"] / ours["mesh"]
    figures = f"{duration(ours['wide mesh'])}, {growth:.1f} times the call to 16"
    yield Row("One call to 160 procs", figures, "at most 10 times", growth <= 10)
    # The memory of 16 procs stays in the processor's caches and that of 160 does not. Here both
    # sides of the comparison pay for that.
    share = ours["wide mesh"] / ours["in parts"]
    figures = f"{duration(ours['in parts'])}; the one call takes {share:.2f} of that"
    yield Row("The same 160 procs, in ten calls to 16", figures)
    yield from floors()


if __name__ == "__main__":
    flags = [word for word in sys.argv[1:] if word == "--quick"]
    named = [word for word in sys.argv[1:] if word != "--quick"]
    if not set(named) <= COMMANDS.keys():
        sys.exit(__doc__)
    show(rows(named or tuple(COMMANDS), flags))
