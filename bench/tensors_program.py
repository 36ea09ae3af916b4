"""Issues small operations to 4 procs. One program for Danaus and for Monarch, which it imports.

For each line of its input, it prints the seconds for one operation, until the procs have run them
all, and then those for the same operation on local tensors.
"""

import sys
import time

import monarch
import torch
from monarch.actor import this_host

PROCS = 4
SECONDS = 1.5
ROUNDS = 25


def seconds_each(finish) -> float:
    x, weight = torch.ones(8, 8), torch.eye(8)
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        for _ in range(ROUNDS):
            x = torch.relu(x @ weight + weight) * 0.5
        count += 4 * ROUNDS
    finish(x)
    return (time.perf_counter() - start) / count


def fetch_from_all(x: torch.Tensor) -> None:
    for rank in range(PROCS):
        monarch.inspect(x, gpus=rank)


if __name__ == "__main__":
    # On a busy machine, four procs can take longer to import torch than the defaults allow.
    monarch.configure(actor_spawn_max_idle="5m", mesh_proc_spawn_max_idle="5m")
    procs = this_host().spawn_procs({"gpus": PROCS})
    for _ in sys.stdin:
        with procs.activate():
            distributed = seconds_each(fetch_from_all)
        print("RESULTS", distributed, seconds_each(lambda x: None), flush=True)
    procs.stop().get()
