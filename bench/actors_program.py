"""A Monarch program, which the actor benchmark runs unchanged on Monarch and on Danaus."""

import os
import sys
import time

import numpy as np
from monarch.actor import Actor, endpoint, this_host

from actors_measures import (
    ARRAY_BYTES,
    IN_FLIGHT,
    PROCS,
    idle_cpu,
    median_awaited_seconds,
    median_pss,
    median_seconds,
    publish,
)


class Sync(Actor):
    @endpoint
    def nothing(self) -> None:
        pass

    @endpoint
    def pid(self) -> int:
        return os.getpid()

    @endpoint
    def last(self, array: "np.ndarray") -> int:
        return int(array[-1])


class Async(Actor):
    @endpoint
    async def nothing(self) -> None:
        pass


def main() -> None:
    results = {}
    start = time.perf_counter()
    one = this_host().spawn_procs({"procs": 1})
    sync, async_ = one.spawn("sync", Sync), one.spawn("async", Async)
    sync.nothing.call_one().get()
    results["cold start"] = time.perf_counter() - start
    results["sync"] = median_seconds(lambda: sync.nothing.call_one().get())
    results["async"] = median_seconds(lambda: async_.nothing.call_one().get())
    results["awaited"] = median_awaited_seconds(lambda: async_.nothing.call_one())
    results["in flight"] = median_seconds(
        lambda: [f.get() for f in [sync.nothing.call_one() for _ in range(IN_FLIGHT)]]
    )
    array = np.ones(ARRAY_BYTES, np.uint8)
    results["array"] = median_seconds(lambda: sync.last.call_one(array).get())
    one.stop().get()

    start = time.perf_counter()
    procs = this_host().spawn_procs({"procs": PROCS})
    mesh = procs.spawn("mesh", Sync)
    pids = list(mesh.pid.call().get().values())
    results["start"] = time.perf_counter() - start
    results["idle cpu"] = idle_cpu(pids)
    results["pss"] = median_pss(pids)
    results["mesh"] = median_seconds(lambda: mesh.nothing.call().get())
    procs.stop().get()

    if "--wide" in sys.argv:
        procs = this_host().spawn_procs({"procs": 10 * PROCS})
        mesh = procs.spawn("wide", Sync)
        results["wide mesh"] = median_seconds(lambda: mesh.nothing.call().get())
        parts = [mesh.slice(procs=slice(i * PROCS, (i + 1) * PROCS)) for i in range(10)]
        results["in parts"] = median_seconds(lambda: [p.nothing.call().get() for p in parts])
        procs.stop().get()
    publish(results)


main()
