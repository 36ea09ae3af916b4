"""How long a heal blocks the survivors, and how fast state moves.

Three replicas train `tiny` while a fourth joins again and again, with its transfer throttled to
last ten of their steps.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from multiprocessing.connection import Connection
from unittest import mock

import torch

from danaus import _heal
from danaus._quorum import Lighthouse
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member
from danaus.train import model
from danaus.train.optimizer import Optimizer
from danaus.train.presets import PRESETS
from danaus.train.ranks import Ranks
from report import Row, medians, show

SURVIVORS = 3
HEALS = 7
HEAL_STEPS = 10
CALM_STEPS = 20
TRANSFER_BYTES = 256 << 20

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["danaus.train.trainer", "torch._dynamo"])


def train(pipe: Connection, lighthouse: str, replica: int) -> None:
    """Waits for a rate, joins, and reports each commit. A joiner reports its heal, and leaves."""
    torch.set_num_threads(1)
    preset, ranks = PRESETS["tiny"], Ranks()
    llama = model.build(preset, preset.seq_len, ranks)
    optimizer = Optimizer(llama.parameters(), 10_000, preset.lr, ranks)
    model.initialize(llama, 0, ranks)
    optimizer.initialize()
    state = [*llama.parameters(), *optimizer.means, *optimizer.squares]

    def forward(number: int) -> tuple[torch.Tensor, int]:
        generator = torch.Generator().manual_seed(number)
        shape = preset.batch_size, preset.seq_len + 1
        sequences = torch.randint(256, shape, generator=generator)
        return model.loss(llama, sequences), preset.batch_size * preset.seq_len

    pipe.send(sum(tensor.nbytes for tensor in state))
    rate = pipe.recv()
    with Member(lighthouse, replica=replica, heal_rate=rate, on_heal=pipe.send) as member:
        member.register_tensors({str(i): tensor for i, tensor in enumerate(state)}, shared=True)
        sync = DataParallel(member, llama.parameters(), optimizer.update)
        while sync.step(forward) and replica < SURVIVORS:
            pipe.send((time.monotonic(), member.seconds_donating))


def _start(stack: ExitStack, lighthouse: str, replica: int) -> tuple[Connection, int]:
    pipe, theirs = _processes.Pipe()
    process = _processes.Process(target=train, args=(theirs, lighthouse, replica))
    process.start()
    theirs.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    return pipe, pipe.recv()


def _blocking() -> Iterator[Row]:
    with ExitStack() as stack:
        key_file = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "key")
        stack.enter_context(mock.patch.dict(os.environ, DANAUS_KEY_FILE=key_file))
        lighthouse = stack.enter_context(closing(Lighthouse(replicas=SURVIVORS)))
        survivors = [_start(stack, lighthouse.address, replica)[0] for replica in range(SURVIVORS)]
        for survivor in survivors:
            survivor.send(None)

        def next_commit() -> tuple[float, list[float]]:
            times, donated = zip(*(survivor.recv() for survivor in survivors), strict=True)
            return max(times), list(donated)

        shares, lengths, steps = [], [], []
        for _ in range(HEALS):
            joiner, state_bytes = _start(stack, lighthouse.address, SURVIVORS)
            while survivors[0].poll():
                next_commit()
            calm = [next_commit() for _ in range(CALM_STEPS)]
            step = statistics.median(b[0] - a[0] for a, b in pairwise(calm))
            joiner.send(state_bytes / (HEAL_STEPS * step))
            report = joiner.recv()
            while survivors[0].poll():
                next_commit()
            donated = max(b - a for a, b in zip(calm[-1][1], next_commit()[1], strict=True))
            shares.append((donated / step, report.waited / step))
            lengths.append(report.seconds / step)
            steps.append(step)

    blocked = statistics.median(map(sum, shares))
    copying, admitting = map(statistics.median, zip(*shares, strict=True))
    yield Row(
        "Time that survivors are blocked by a heal, throttled to last 10 steps",
        f"{blocked:.2f} of a median step of {statistics.median(steps) * 1e3:.0f} ms: {copying:.2f}"
        f" copying, and at most {admitting:.2f} as the joiner enters; the heal took"
        f" {statistics.median(lengths):.0f} steps",
        "at most half a median step in all",
        blocked <= 0.5,
    )


def _transfer() -> Iterator[Row]:
    state, landing = (torch.ones(TRANSFER_BYTES, dtype=torch.uint8).numpy() for _ in range(2))

    def rate(move: Callable[[], object]) -> float:
        started = time.perf_counter()
        move()
        return TRANSFER_BYTES / (time.perf_counter() - started) / 1e9

    def snapshot() -> float:
        with closing(_heal.Outlet()) as outlet:
            return rate(lambda: outlet.publish(0, [state]))

    with ExitStack() as stack:
        outlets = [stack.enter_context(closing(_heal.Outlet())) for _ in range(SURVIVORS)]
        sources = [stack.enter_context(closing(_heal.Source(o.address))) for o in outlets]
        for outlet in outlets:
            outlet.publish(0, [state])
        sides = {
            "snapshot": snapshot,
            "fetch": lambda: rate(lambda: _heal.fetch(sources, 0, lambda _: [landing], bool)),
            "digest": lambda: rate(lambda: _heal.checksum([state])),
            "memcpy": lambda: rate(lambda: landing.__setitem__(..., state)),
        }
        rates = medians(sides, 5)
    yield Row(
        "Moving 256 MiB of state on one host, with checksums",
        ", ".join(f"{name} {value:.1f} GB/s" for name, value in rates.items()),
    )


def rows() -> Iterator[Row]:
    yield from _blocking()
    yield from _transfer()


if __name__ == "__main__":
    show(rows())
