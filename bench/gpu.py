"""What Danaus costs on a GPU: a lone replica's speed, and a heal's copies to and from the host."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import torch

from danaus._quorum import Lighthouse
from danaus.ft._tensors import Landing, buffers_of
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member
from danaus.replicas import Seat
from danaus.train import device, model
from danaus.train.optimizer import Optimizer
from danaus.train.presets import PRESETS, Preset
from danaus.train.ranks import Ranks
from report import Row, medians, show

MODEL = "llama3-1b"
TURNS = 5
STEPS = 10
BARE_BYTES = 1 << 30

_SPEED = f"Tokens a second of one replica of `{MODEL}`", "97% of the same loop without Danaus"
_COPIES = "Copies between device and host while healing", "80% of a bare pinned copy"


def _rate(amount: float, work: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return amount / (time.perf_counter() - started)

    return measure


def _speed(preset: Preset, llama: torch.nn.Module, optimizer: Optimizer, ranks: Ranks) -> Row:
    tokens = preset.batch_size * preset.seq_len
    sequences = torch.randint(256, (preset.batch_size, preset.seq_len + 1))
    steps = itertools.count()

    def plain() -> None:
        for _ in range(STEPS):
            model.loss(llama, sequences).backward()
            optimizer.update(next(steps))
            llama.zero_grad()

    def tolerant() -> None:
        for _ in range(STEPS):
            sync.step(lambda _: (model.loss(llama, sequences), tokens))

    with (
        closing(Lighthouse(replicas=1, hang_timeout=600)) as lighthouse,
        Member(lighthouse.address, replica=0) as member,
    ):
        member.register_tensors(dict(llama.named_parameters()), shared=True)
        sync = DataParallel(
            member,
            llama.parameters(),
            lambda _: optimizer.update(next(steps)),
            bucket_bytes=device.bucket_bytes(ranks.device),
        )
        sides = {"Danaus": _rate(STEPS * tokens, tolerant), "plain": _rate(STEPS * tokens, plain)}
        medians(sides, 1)
        speeds = medians(sides, TURNS)
    share = speeds["Danaus"] / speeds["plain"]
    figures = f"{speeds['Danaus']:,.0f} against {speeds['plain']:,.0f}: {share:.1%}"
    return Row(_SPEED[0], figures, _SPEED[1], share >= 0.97)


def _copies(state: list[torch.Tensor], where: torch.device) -> Row:
    """A donor's and a joiner's own calls. Their first one also pins the memory."""
    gigabytes = sum(tensor.nbytes for tensor in state) / 1e9
    on_host = torch.empty(BARE_BYTES, dtype=torch.uint8).pin_memory()
    on_device = torch.empty_like(on_host, device=where)
    down = _rate(gigabytes, lambda: buffers_of(state))
    first = down()

    def up() -> float:
        landing = Landing(state)
        landing.allocate([tensor.nbytes for tensor in state])
        return _rate(gigabytes, landing.settle)()

    sides = {
        "down": down,
        "bare down": _rate(BARE_BYTES / 1e9, lambda: on_host.copy_(on_device, non_blocking=True)),
        "up": up,
        "bare up": _rate(BARE_BYTES / 1e9, lambda: on_device.copy_(on_host, non_blocking=True)),
    }
    rates = medians(sides, TURNS)
    shares = {way: rates[way] / rates[f"bare {way}"] for way in ("down", "up")}
    figures = (
        f"{gigabytes:.1f} GB to the host at {rates['down']:.1f} GB/s ({shares['down']:.0%}), and "
        f"back at {rates['up']:.1f} GB/s ({shares['up']:.0%}); {first:.1f} GB/s with the pinning"
    )
    return Row(_COPIES[0], figures, _COPIES[1], min(shares.values()) >= 0.8)


def measure(preset: Preset, where: torch.device) -> Iterator[Row]:
    ranks = Ranks(device=where)
    llama = model.build(preset, preset.seq_len, ranks)
    optimizer = Optimizer(llama.parameters(), 10_000, preset.lr, ranks)
    model.initialize(llama, 0, ranks)
    optimizer.initialize()
    yield _speed(preset, llama, optimizer, ranks)
    yield _copies([*llama.parameters(), *optimizer.means, *optimizer.squares], where)


def rows() -> Iterator[Row]:
    where = device.take(Seat(0, 1, 1, 1, lighthouse=""), exact=False)
    if where == device.CPU:
        for measure_name, target in (_SPEED, _COPIES):
            yield Row(measure_name, "not measured: there is no GPU", target)
        return
    yield Row("GPU", f"{torch.cuda.get_device_name(where)}, torch {torch.__version__}")
    yield from measure(PRESETS[MODEL], where)


if __name__ == "__main__":
    show(rows())
