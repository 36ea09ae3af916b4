"""Reads 256 MiB from another proc, on Monarch or on Danaus, and prints the seconds as JSON."""

import json
import statistics
import time

import torch
from monarch.actor import Actor, endpoint, this_host
from monarch.rdma import RDMABuffer

BYTES = 256 << 20
READS = 3


class Side(Actor):
    def __init__(self, fill: int) -> None:
        self.data = torch.full((BYTES,), fill, dtype=torch.uint8)

    @endpoint
    def lend(self) -> RDMABuffer:
        self.buffer = RDMABuffer(self.data)
        return self.buffer

    @endpoint
    def read(self, buffer: RDMABuffer) -> float:
        self.data.zero_()
        started = time.perf_counter()
        buffer.read_into(self.data).get()
        seconds = time.perf_counter() - started
        assert self.data.min() == 1
        return seconds


if __name__ == "__main__":
    procs = this_host().spawn_procs({"sides": 2})
    buffer = procs.slice(sides=0).spawn("owner", Side, 1).lend.call_one().get()
    reader = procs.slice(sides=1).spawn("reader", Side, 0)
    seconds = [reader.read.call_one(buffer).get() for _ in range(1 + READS)]
    print(json.dumps(statistics.median(seconds[1:])), flush=True)
    procs.stop().get()
