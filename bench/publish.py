"""Publishing the `small` model's weights to generators, against sending them through Ray."""

import json
import math
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from danaus.train.presets import PRESETS, Preset
from report import Row, show

BENCH = Path(__file__).resolve().parent
PYTHONS = {"danaus": [sys.executable], "ray": [BENCH.parent / "scripts/peer-env", "ray", "python"]}
GENERATORS, TURNS, TARGET = 4, 2, 3


def shapes_of(preset: Preset) -> list[tuple[int, ...]]:
    width, kv_width = preset.width, preset.width // preset.heads * preset.kv_heads
    layer = [(width, width), (kv_width, width), (width,)] * 2 + [(preset.ffn, width)] * 3
    shapes = [*layer * preset.layers, (width,), *[(preset.vocabulary, width)] * 2]
    assert sum(map(math.prod, shapes)) == preset.parameters
    return shapes


def rows() -> Iterator[Row]:
    arguments = [str(GENERATORS), json.dumps(shapes_of(PRESETS["small"]))]
    samples = defaultdict(list)
    for side, python in list(PYTHONS.items()) * TURNS:
        output = subprocess.check_output(
            [*python, BENCH / "publish_sides.py", side, *arguments],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            text=True,
            timeout=600,
        )
        for name, seconds in json.loads(output.split("RESULTS")[1].splitlines()[0]).items():
            samples[name].append(seconds * 1e3)
    ours, ray, arrays = (statistics.median(samples[name]) for name in ("danaus", "ray", "arrays"))
    yield Row(
        f"Publishing `small`'s weights to {GENERATORS} generators",
        f"{ours:.0f} ms; the state dict through Ray {ray:.0f} ms ({ray / ours:.1f}x), "
        f"or as NumPy arrays {arrays:.0f} ms ({arrays / ours:.1f}x)",
        f"{TARGET}x the state dict through Ray",
        ray / ours >= TARGET,
    )


if __name__ == "__main__":
    show(rows())
