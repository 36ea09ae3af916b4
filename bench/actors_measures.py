"""How each side of the actor benchmark is timed. Runs in the peers' environments too."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterable

import psutil

IN_FLIGHT = 1000
PROCS = 16
ARRAY_BYTES = 64 << 20
SECONDS = 0.15 if "--quick" in sys.argv else 0.5


def median_seconds(action: Callable[[], object]) -> float:
    """Warms `action` up for a third of the time, then gives the median of at least 3 runs."""
    for duration in (SECONDS / 2, SECONDS):
        samples: list[float] = []
        end = time.perf_counter() + duration
        while (start := time.perf_counter()) < end or len(samples) < 3:
            action()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def median_awaited_seconds(action: Callable[[], Awaitable[object]]) -> float:
    async def sample() -> list[float]:
        samples: list[float] = []
        end = time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end:
            await action()
            samples.append(time.perf_counter() - start)
        return samples

    return statistics.median(asyncio.run(sample()))


def median_pss(pids: Iterable[int]) -> float:
    return statistics.median(psutil.Process(pid).memory_full_info().pss for pid in pids)


def idle_cpu(pids: Iterable[int]) -> float:
    """The share of one core that a proc uses while nothing is sent to it."""
    threads = [f"/proc/{pid}/task/{t.id}" for pid in pids for t in psutil.Process(pid).threads()]

    def run_ns(thread: str) -> int:
        try:
            with open(f"{thread}/schedstat") as file:
                return int(file.read().split()[0])
        except OSError:
            return 0

    time.sleep(SECONDS)
    before = [run_ns(thread) for thread in threads]
    time.sleep(2 * SECONDS)
    used = sum(max(0, run_ns(thread) - ns) for thread, ns in zip(threads, before, strict=True))
    return used / 1e9 / (2 * SECONDS) / PROCS


def publish(results: dict[str, float]) -> None:
    print("RESULTS", json.dumps(results), flush=True)
