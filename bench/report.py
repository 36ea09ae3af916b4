"""A benchmark's results, and how sides take turns so that drift hits them alike."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    measure: str
    figures: str
    target: str = ""
    met: bool | None = None


def medians(sides: Mapping[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Measures each side once a turn, and gives each side's median."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(turns):
        for name, measure in sides.items():
            samples[name].append(measure())
    return {name: statistics.median(values) for name, values in samples.items()}


def show(rows: Iterable[Row]) -> None:
    for row in rows:
        verdict = {True: "met", False: "MISSED", None: ""}[row.met]
        print(f"| {row.measure} | {row.figures} | {row.target} | {verdict} |", flush=True)
