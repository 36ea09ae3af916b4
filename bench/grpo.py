"""The GRPO example to its end, on three seeds, while a generator and a learner are killed."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from report import Row, show

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/grpo.py"
SEEDS = (0, 1, 2)
BEFORE, AFTER, SECONDS = 0.3, 0.7, 300


def rows() -> Iterator[Row]:
    for seed in SEEDS:
        command = [sys.executable, EXAMPLE, "--kill", "--seed", str(seed)]
        start = time.monotonic()
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=3600)
        seconds = time.monotonic() - start
        first, *_, last = map(float, re.findall(r"exact match ([\d.]+)", output))
        killed = re.findall(r"restarting part \d+ of (\w+)s: was killed", output)
        yield Row(
            f"GRPO's exact match on held-out prompts, seed {seed}",
            f"from {first:.3f} to {last:.3f} in {seconds:.0f} s; killed: {', '.join(killed)}",
            f"from under {BEFORE} to over {AFTER} in {SECONDS} s, through both kills",
            first < BEFORE and last > AFTER and seconds <= SECONDS and len(set(killed)) == 2,
        )


if __name__ == "__main__":
    show(rows())
