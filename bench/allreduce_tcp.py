"""All-reduce of fp32 over TCP between network namespaces, beside Gloo's in the same processes."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from allreduce import MIB, timed
from danaus import _collective
from report import Row, medians, show

sys.path.append(str(Path(__file__).parents[1] / "tests/clusters"))
from network import Network, why_unavailable

LARGE, SMALL = 64 * MIB, 4096
LINK_BITS = 10**9
# The limit counts whole Ethernet frames, and so much of each is TCP's payload.
PAYLOAD_SHARE = 1448 / 1514


def open_group(encrypted: bool) -> _collective.Group:
    os.environ["DANAUS_ENCRYPT_BULK"] = str(int(encrypted))
    group = _collective.Group(timeout=120)
    addresses = [""] * dist.get_world_size()
    dist.all_gather_object(addresses, group.address)
    group.configure(1, addresses)
    tensor = torch.full((LARGE // 4,), float(group.rank))
    group.allreduce(tensor, tensor).wait()
    assert (tensor == sum(range(group.size))).all()
    return group


def member(rank: int, size: int, store: str) -> None:
    """Answers each line of its input with the seconds a call of the sides that it names."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    clear, encrypted = open_group(False), open_group(True)
    sides = {
        "clear": lambda: clear.allreduce(tensor, tensor, inline=True).wait(),
        "encrypted": lambda: encrypted.allreduce(tensor, tensor, inline=True).wait(),
        "gloo": lambda: dist.all_reduce(tensor),
    }
    for line in sys.stdin:
        names, size_bytes, calls, turns = json.loads(line)
        tensor = torch.zeros(size_bytes // 4)
        seconds = medians({name: timed(sides[name], calls) for name in names}, turns)
        print(json.dumps(seconds), flush=True)
    dist.destroy_process_group()


def measure(
    members: list[subprocess.Popen[str]], sides: list[str], size_bytes: int, calls: int, turns: int
) -> dict[str, float]:
    for process in members:
        print(json.dumps([sides, size_bytes, calls, turns]), file=process.stdin, flush=True)
    answers = [process.stdout.readline() for process in members]
    return json.loads(answers[0])


def against_gloo(title: str, seconds: dict[str, float], target: float | None) -> Row:
    ms = {name: f"{value * 1e3:.3g} ms" for name, value in seconds.items()}
    ratio = seconds["gloo"] / seconds["clear"]
    figures = (
        f"Unencrypted {ms['clear']}, Gloo {ms['gloo']}: {ratio:.2f} times as fast; "
        f"encrypted {ms['encrypted']}: {seconds['gloo'] / seconds['encrypted']:.2f} times"
    )
    return Row(title, figures, *((f"{target} times", ratio >= target) if target else ()))


def against_links(title: str, seconds: float, size: int) -> Row:
    # No all-reduce can send less than this from each host.
    bits_per_second = 2 * (size - 1) / size * LARGE * 8 / seconds
    share = bits_per_second / (LINK_BITS * PAYLOAD_SHARE)
    figures = (
        f"{seconds * 1e3:.0f} ms, {bits_per_second / 1e6:.0f} Mbit/s a link: "
        f"{share:.1%} of what TCP can carry there"
    )
    return Row(f"{title}, encrypted, links of 1 Gbit/s", figures, "90%", share >= 0.9)


def rows_for(size: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, Network(size) as network:
        settings = {"DANAUS_INTERFACE": "eth0", "GLOO_SOCKET_IFNAME": "eth0"}
        members = [
            host.start(
                [sys.executable, __file__, str(rank), str(size), f"{folder}/store"],
                env=os.environ | settings | {"DANAUS_KEY_FILE": f"{folder}/key"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, host in enumerate(network.hosts)
        ]
        title, sides = f"All-reduce over TCP, {size} hosts", ["clear", "encrypted", "gloo"]
        yield against_gloo(f"{title}, 64 MiB", measure(members, sides, LARGE, 2, 5), 1.2)
        yield against_gloo(f"{title}, 4 KiB", measure(members, sides, SMALL, 50, 5), None)
        for host in network.hosts:
            host.limit(LINK_BITS)
        seconds = measure(members, ["encrypted"], LARGE, 1, 3)["encrypted"]
        yield against_links(f"{title}, 64 MiB", seconds, size)


def rows() -> Iterator[Row]:
    if reason := why_unavailable():
        yield Row("All-reduce over TCP", f"Not measured: {reason}")
        return
    for size in (2, 4):
        yield from rows_for(size)


if __name__ == "__main__":
    if sys.argv[1:]:
        member(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    else:
        show(rows())
