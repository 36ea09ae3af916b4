"""The two ends of the benchmark of calls to many hosts.

Usage: remote_scale.py workers ADDRESS...
       remote_scale.py controller ADDRESS...
"""

import os
import sys
import time

from actors_measures import publish
from danaus.actor import Actor, attach_to_workers, endpoint, run_worker_loop_forever
from danaus.actor._process import process

CALLS = 100


class Member(Actor):
    @endpoint
    def nothing(self) -> None:
        pass


def serve(addresses: list[str]) -> None:
    """Each worker is a process with a host agent of its own. Forking only saves their imports."""
    for address in addresses:
        if not os.fork():
            run_worker_loop_forever(address=address)
    for _ in addresses:
        os.wait()


def count_messages() -> int:
    traffic = process().node.traffic()
    return traffic["messages_sent"] + traffic["messages_received"]


def control(addresses: list[str]) -> None:
    hosts = attach_to_workers(workers=addresses)
    everyone = hosts.spawn_procs({"procs": 1}).spawn("members", Member)
    everyone.nothing.call().get()
    results = {}
    count = len(addresses)
    while count >= 8:
        mesh = everyone.slice(hosts=slice(count))
        for _ in range(2):  # the first turn connects the tree
            before, start = count_messages(), time.perf_counter()
            for _ in range(CALLS):
                mesh.nothing.call().get()
        results[f"seconds {count}"] = (time.perf_counter() - start) / CALLS
        results[f"messages {count}"] = (count_messages() - before) / CALLS
        count //= 4
    publish(results)
    hosts.shutdown().get()


if __name__ == "__main__":
    {"workers": serve, "controller": control}[sys.argv[1]](sys.argv[2:])
