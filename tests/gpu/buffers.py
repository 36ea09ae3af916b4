"""Usage: buffers.py DEVICE

Reads and writes a slice of another process's tensor, from that device and from the CPU, behind
kernels that are still queued. It ends well if the right bytes arrive, and no others.
"""

import multiprocessing
import os
import sys
import warnings

import torch

from danaus.rdma import RDMABuffer

LENGTH, SLICE = 6 << 20, slice(1251, (5 << 20) + 7)


def late(seed, device):
    """Numbers that the device has yet to write when this returns."""
    busy = torch.zeros(LENGTH, device=device)
    for _ in range(0 if device == "cpu" else 1000):
        busy += 1
    return torch.arange(LENGTH, dtype=torch.int32, device=device) + seed


def holds(tensor, around, inside):
    expected = late(around, "cpu")
    expected[SLICE] += inside - around
    return torch.equal(tensor.cpu(), expected)


def own(pipe, device):
    if "DANAUS_HOST_ID" in os.environ:
        os.environ["DANAUS_HOST_ID"] += " too"
    tensor = late(0, device)
    pipe.send(RDMABuffer(tensor[SLICE]))
    for inside in iter(pipe.recv, None):
        pipe.send(holds(tensor, 0, inside))


def main(device):
    pipe, theirs = multiprocessing.Pipe()
    # Before this process starts its driver.
    multiprocessing.get_context("fork").Process(
        target=own, args=(theirs, device), daemon=True
    ).start()
    theirs.close()
    buffer = pipe.recv()
    for turn, ours in enumerate((device, "cpu")):
        landing = late(100, ours)
        buffer.read_into(landing[SLICE]).get()
        assert holds(landing, 100, turn), f"a read into {ours}"
        buffer.write_from(late(turn + 1, ours)[SLICE]).get()
        pipe.send(turn + 1)
        assert pipe.recv(), f"a write from {ours}"


warnings.simplefilter("ignore")
main(sys.argv[1])
