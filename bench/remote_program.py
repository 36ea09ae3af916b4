"""A Monarch program that calls a proc on a worker, and runs unchanged on Monarch and on Danaus.

Usage: remote_program.py worker|client|both ADDRESS [--keyed]
With --keyed, which only Danaus can do, the two authenticate each other.
"""

import subprocess
import sys

import numpy as np
from monarch.actor import (
    Actor,
    attach_to_workers,
    enable_transport,
    endpoint,
    run_worker_loop_forever,
)

from actors_measures import ARRAY_BYTES, IN_FLIGHT, median_seconds, publish

ROLE, ADDRESS, *FLAGS = sys.argv[1:]
TRUST = {} if "--keyed" in FLAGS else {"ca": "trust_all_connections"}


class Far(Actor):
    @endpoint
    def nothing(self) -> None:
        pass

    @endpoint
    def last(self, array: "np.ndarray") -> int:
        return int(array[-1])


def client() -> None:
    if "127.0.0.1" in ADDRESS:
        enable_transport("tcp://127.0.0.1:0")
    hosts = attach_to_workers(workers=[ADDRESS], **TRUST)
    far = hosts.spawn_procs({"procs": 1}).spawn("far", Far)
    far.nothing.call_one().get()
    array = np.ones(ARRAY_BYTES, np.uint8)
    actions = {
        "sync": lambda: far.nothing.call_one().get(),
        "in flight": lambda: [f.get() for f in [far.nothing.call_one() for _ in range(IN_FLIGHT)]],
        "array": lambda: far.last.call_one(array).get(),
    }
    publish({name: median_seconds(action) for name, action in actions.items()})
    hosts.shutdown().get()


if ROLE == "worker":
    run_worker_loop_forever(address=ADDRESS, **TRUST)
elif ROLE == "client":
    client()
else:
    with subprocess.Popen([sys.executable, __file__, "worker", ADDRESS, *FLAGS]) as worker:
        try:
            client()
        finally:
            worker.kill()
