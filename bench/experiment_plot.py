"""An experiment as an SVG: the loss of both runs, and the replicas that were active."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape

import numpy

from training import Run

_WIDTH, _HEIGHT, _LEFT, _RIGHT = 760, 430, 56, 740
_INK, _FAINT, _GRID = "#1c2026", "#5f6875", "#e0e3e8"
_BLUE, _GREY, _RED = "#2563c9", "#aab1bb", "#cf2e3c"


def _text(x: float, y: float, words: str, colour: str = _FAINT, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {more}>{escape(words)}</text>'


def _ticks(low: float, high: float, most: int) -> list[float]:
    unit = 10 ** math.floor(math.log10((high - low) / most))
    gap = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= most)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


@dataclass(frozen=True)
class _Panel:
    top: int
    bottom: int
    steps: int
    low: float
    high: float

    def x(self, step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / self.steps

    def y(self, value: float) -> float:
        return self.bottom - (self.bottom - self.top) * (value - self.low) / (self.high - self.low)

    def frame(self, name: str, ticks: Iterable[float]) -> Iterator[str]:
        yield _text(_LEFT, self.top - 10, name, _INK)
        for value in ticks:
            yield self.line([(0, value), (self.steps, value)], _GRID, 1)
            yield _text(_LEFT - 8, self.y(value) + 4, f"{value:g}", more='text-anchor="end"')

    def line(self, points: Iterable[tuple[float, float]], colour: str, width: float) -> str:
        path = " ".join(f"{self.x(step):.1f},{self.y(value):.1f}" for step, value in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _losses(faulty: Run, calm: Run, steps: int) -> Iterator[str]:
    curves = [[(c["step"], c["loss"]) for c in run.events("commit")] for run in (calm, faulty)]
    losses = [loss for curve in curves for _, loss in curve]
    panel = _Panel(64, 250, steps, 0.95 * min(losses), 1.02 * max(losses))
    yield from panel.frame("Training loss", _ticks(panel.low, panel.high, 6))
    looks = [("No faults", calm, _GREY, 5), ("With faults", faulty, _BLUE, 1.8)]
    for index, (curve, (name, run, colour, width)) in enumerate(zip(curves, looks, strict=True)):
        yield panel.line(curve, colour, width)
        y = panel.top + 22 + 20 * index
        yield f'<path d="M500 {y - 4}h24" stroke="{colour}" stroke-width="{width}"/>'
        yield _text(532, y, f"{name}: eval_loss {run.summary()['eval_loss']:.4f}", _INK)


def _activity(run: Run, faults: Sequence[float], steps: int) -> Iterator[str]:
    quorums, commits = run.events("quorum"), run.events("commit")
    # Within a round, time stands for steps.
    clock = [quorums[0]["t"], *(c["t"] for c in commits)], [0, *(c["step"] for c in commits)]
    counts = [len(quorum["replicas"]) for quorum in quorums]
    edges = [*numpy.interp([quorum["t"] for quorum in quorums], *clock), steps]
    low, high = min(counts), max(counts)
    panel = _Panel(296, 380, steps, low - max(1, (high - low) / 4), high)
    yield from panel.frame("Active replicas", sorted({low, (low + high) // 2, high}))
    yield panel.line(
        [(edge, count) for i, count in enumerate(counts) for edge in edges[i : i + 2]], _BLUE, 1.5
    )
    marks = "".join(f"M{panel.x(step):.1f} 374v10" for step in numpy.interp(faults, *clock))
    yield f'<path d="{marks}" stroke="{_RED}" stroke-width="1.5"/>'
    yield _text(_RIGHT, panel.top - 10, f"{len(faults)} faults", _RED, 'text-anchor="end"')
    for step in _ticks(0, steps, 8):
        yield _text(panel.x(step), 402, f"{step:g}", more='text-anchor="middle"')
    yield _text(panel.x(steps / 2), 420, "Step", more='text-anchor="middle"')


def draw(title: str, faulty: Run, calm: Run, faults: Sequence[float]) -> str:
    steps = faulty.summary()["steps"]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="system-ui, sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="#fff"/>',
        _text(_LEFT, 28, title, _INK, 'font-size="15" font-weight="600"'),
        *_losses(faulty, calm, steps),
        *_activity(faulty, faults, steps),
        "</svg>\n",
    ]
    return "\n".join(parts)
