"""The twin of actors_program.py, on Ray."""

import os
import time

import numpy as np
import ray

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


@ray.remote(num_cpus=0)
class Sync:
    def nothing(self) -> None:
        pass

    def pid(self) -> int:
        return os.getpid()

    def last(self, array: "np.ndarray") -> int:
        return int(array[-1])


@ray.remote(num_cpus=0)
class Async:
    async def nothing(self) -> None:
        pass


def main() -> None:
    start = time.perf_counter()
    ray.init(include_dashboard=False, object_store_memory=1 << 30, _node_ip_address="127.0.0.1")
    results = {}
    sync, async_ = Sync.remote(), Async.remote()
    ray.get(sync.nothing.remote())
    results["cold start"] = time.perf_counter() - start
    results["sync"] = median_seconds(lambda: ray.get(sync.nothing.remote()))
    results["async"] = median_seconds(lambda: ray.get(async_.nothing.remote()))
    results["awaited"] = median_awaited_seconds(lambda: async_.nothing.remote())
    results["in flight"] = median_seconds(
        lambda: ray.get([sync.nothing.remote() for _ in range(IN_FLIGHT)])
    )
    array = np.ones(ARRAY_BYTES, np.uint8)
    results["array"] = median_seconds(lambda: ray.get(sync.last.remote(array)))
    ray.kill(sync)
    ray.kill(async_)

    start = time.perf_counter()
    mesh = [Sync.remote() for _ in range(PROCS)]
    pids = ray.get([actor.pid.remote() for actor in mesh])
    results["start"] = time.perf_counter() - start
    results["idle cpu"] = idle_cpu(pids)
    results["pss"] = median_pss(pids)
    results["mesh"] = median_seconds(lambda: ray.get([actor.nothing.remote() for actor in mesh]))
    publish(results)
    ray.shutdown()


main()
