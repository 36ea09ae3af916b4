"""One-sided reads on one host, over TCP and over Soft-RoCE, and healing over limited links.

Usage: rdma.py [PART...], where a part is host, tcp, verbs or donors.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from rdma_roles import command_for, filled, rate, started
from report import Row, medians, show

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "bench" / "rdma_program.py"
sys.path.append(str(ROOT / "tests" / "clusters"))

import network  # noqa: E402
import soft_roce  # noqa: E402

BYTES = 256 << 20
GUEST_BYTES = 16 << 20
LINK_BITS = 10**9


def _result(command: list[Any]) -> Any:
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def host() -> Row:
    source, landing = filled(BYTES), filled(BYTES)
    ours = [sys.executable, "-m", "danaus", "run", "--compat", PROGRAM]
    theirs = [ROOT / "scripts/peer-env", "monarch", "python", PROGRAM]
    copy = partial(rate, BYTES, partial(landing.__setitem__, slice(None), source))
    sides = {
        "Danaus": lambda: BYTES / _result(ours),
        "Monarch": lambda: BYTES / _result(theirs),
        "`memcpy`": lambda: medians({"": copy}, 3)[""],
    }
    rates = medians(sides, 2)
    ratio = rates["Danaus"] / rates["Monarch"]
    figures = ", ".join(f"{name} {value / 1e9:.2f} GB/s" for name, value in rates.items())
    return Row(
        "`read_into` of 256 MiB on one host",
        f"{figures}: {ratio:.1f} times",
        "3 times as fast as Monarch's",
        ratio >= 3,
    )


def tcp() -> Row:
    rates = _result(command_for("tcp", BYTES))
    clear, encrypted = (rates[name] / rates["bare"] for name in ("clear", "encrypted"))
    return Row(
        "The same over TCP on loopback, unencrypted like the bare socket",
        f"{rates['clear'] / 1e9:.2f} GB/s, {clear:.0%} of a bare socket's"
        f" {rates['bare'] / 1e9:.2f}; encrypted {rates['encrypted'] / 1e9:.2f}, {encrypted:.0%}",
        "80% of a bare socket",
        clear >= 0.8,
    )


def verbs() -> Row:
    measure, target = "`read_into` of 16 MiB over Soft-RoCE, under QEMU", "80% of `ib_read_bw`"
    try:
        outcome = soft_roce.run({"reads": shlex.join(command_for("verbs", GUEST_BYTES))})["reads"]
    except soft_roce.Unavailable as error:
        return Row(measure, f"not measured: {error}", target)
    if outcome.status:
        raise RuntimeError(outcome.output)
    rates = json.loads(outcome.output.splitlines()[-1])
    share = rates["danaus"] / rates["ib_read_bw"]
    figures = f"{rates['danaus'] / 1e6:.1f} MB/s, {share:.0%} of {rates['ib_read_bw'] / 1e6:.1f}"
    return Row(measure, figures, target, share >= 0.8)


def donors() -> Row:
    measure = "Healing 256 MiB from three donors, each limited to 1 Gbit/s, encrypted"
    target = "2.5 times as fast as from one"
    if reason := network.why_unavailable():
        return Row(measure, f"not measured: {reason}", target)
    with ExitStack() as stack:
        joiner, *holders = stack.enter_context(network.Network(4)).hosts
        addresses = []
        for holder in holders:
            holder.limit(LINK_BITS)
            command = holder.command(command_for("donor", BYTES))
            addresses.append(stack.enter_context(started(command, DANAUS_INTERFACE="eth0")))
        rates = _result(joiner.command(command_for("joiner", BYTES, *addresses)))
    ratio = rates["all"] / rates["one"]
    figures = (
        f"{rates['all'] / 1e6:.0f} MB/s, {ratio:.2f} times one donor's {rates['one'] / 1e6:.0f}"
    )
    return Row(measure, figures, target, ratio >= 2.5)


PARTS = {part.__name__: part for part in (host, tcp, verbs, donors)}


def rows(names: tuple[str, ...] = ()) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"DANAUS_KEY_FILE": f"{folder}/key", "OMP_NUM_THREADS": "1"}
        for name in names or PARTS:
            with mock.patch.dict(os.environ, settings):
                row = PARTS[name]()
            yield row


if __name__ == "__main__":
    show(rows(tuple(sys.argv[1:])))
