"""All-reduce of fp32 in place, beside Gloo's in the same processes."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist

from danaus import _collective
from report import Row, medians, show

MIB = 1 << 20
# Mebibytes, calls a turn, and the target as a multiple of Gloo's speed.
CASES = [(64, 4, 3), (1, 100, 8)]
TURNS = 7


def timed(call: Callable[[], object], calls: int) -> Callable[[], float]:
    """Gives the mean seconds a call on the slowest rank."""

    def measure() -> float:
        dist.barrier()
        call()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = torch.tensor((time.perf_counter() - start) / calls)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds)

    return measure


def compare(group: _collective.Group, mebibytes: int, calls: int) -> dict[str, float]:
    tensor = torch.full((mebibytes * MIB // 4,), float(group.rank))
    group.allreduce(tensor, tensor).wait()
    assert (tensor == sum(range(group.size))).all()
    tensor.zero_()  # Repeated sums of anything else would overflow.
    sides = {
        "danaus": lambda: group.allreduce(tensor, tensor, inline=True).wait(),
        "queued": lambda: group.allreduce(tensor, tensor).wait(),
        "gloo": lambda: dist.all_reduce(tensor),
    }
    return medians({name: timed(call, calls) for name, call in sides.items()}, TURNS)


def member(rank: int, size: int, store: str, results: SimpleQueue) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    group = _collective.Group(timeout=120)
    addresses = [""] * size
    dist.all_gather_object(addresses, group.address)
    group.configure(1, addresses)
    figures = [compare(group, mebibytes, calls) for mebibytes, calls, _ in CASES]
    if rank == 0:
        results.put(figures)
    dist.destroy_process_group()


def rows() -> Iterator[Row]:
    for size in (2, 4):
        results = multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(member, (size, f"{folder}/store", results), size)
        for (mebibytes, _, target), seconds in zip(CASES, results.get(), strict=True):
            ratio = seconds["gloo"] / seconds["danaus"]
            ms = {name: f"{value * 1e3:.3g} ms" for name, value in seconds.items()}
            yield Row(
                f"All-reduce, {size} ranks, {mebibytes} MiB of fp32 ({_collective.kernels()})",
                f"Danaus {ms['danaus']} ({ms['queued']} on the group's thread), "
                f"Gloo {ms['gloo']}: {ratio:.1f} times as fast",
                f"{target} times",
                ratio >= target,
            )


if __name__ == "__main__":
    show(rows())
