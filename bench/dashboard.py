"""How long a run of a million steps takes to open in Chromium. It needs Debian's `chromium`."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from report import Row, medians, show

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))

from dashboards import danaus_serving
from fake_runs import eventful, write_run

STEPS = 1_000_000


def opening(page: Page, out: Path) -> float:
    """From the command's start until the curves are drawn."""
    page.goto("about:blank")
    began = time.perf_counter()
    with danaus_serving("dashboard", out) as client:
        page.goto(client.url)
        page.wait_for_selector("#chart-loss .curve", state="attached")
        return time.perf_counter() - began


def parsing(out: Path) -> float:
    began = time.perf_counter()
    with (out / "events.jsonl").open("rb") as lines:
        for line in lines:
            json.loads(line)
    return time.perf_counter() - began


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        out = write_run(Path(folder, "run"), eventful(4, STEPS, 1000))
        took = medians({"open": lambda: opening(page, out), "parse": lambda: parsing(out)}, 3)
    figures = f"{took['open']:.2f} s; Python's json alone takes {took['parse']:.2f} s"
    yield Row("Opening a run of a million steps and 1,000 faults", figures, "2 s", took["open"] < 2)


if __name__ == "__main__":
    show(rows())
