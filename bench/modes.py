"""What `--exact` costs, and what `--quantize` saves."""

from collections.abc import Iterator

import training
from danaus.train.presets import PRESETS
from report import Row, show

DILOCO_STEPS = 300
SEEDS = range(4)
TURNS = 20


def _cost_of_exact(microbatches: int) -> Row:
    """The machine drifts by more than the target, so two live runs take short turns."""
    batch_size = PRESETS["tiny"].batch_size * microbatches // training.REPLICAS
    stretches: dict[str, list[list[training.Commit]]] = {"exact": [], "default": []}
    with (
        training.danaus("--exact", "--microbatches", microbatches) as exact,
        training.danaus("--batch-size", batch_size) as default,
    ):
        exact.settle()
        default.settle()
        for _ in range(TURNS):
            with default.paused():
                stretches["exact"].append(exact.steady(1, settle=1))
            with exact.paused():
                stretches["default"].append(default.steady(1, settle=1))
    speed = {side: training.tokens_a_second(*turns) for side, turns in stretches.items()}
    cost = 1 - speed["exact"] / speed["default"]
    return Row(
        f"Cost of `--exact` at the same global batch, {microbatches} microbatches on 4 replicas",
        f"{cost:.1%} ({speed['exact']:,.0f} tokens a second; without it {speed['default']:,.0f})",
        "at most 10%",
        cost <= 0.1,
    )


def _diloco(*flags: object) -> tuple[int, float]:
    with training.danaus("--sync", "diloco", *flags, steps=DILOCO_STEPS) as run:
        eval_loss = run.summary()["eval_loss"]
        return sum(event["bytes_sent"] for event in run.events("traffic")), eval_loss


def _quantized() -> Row:
    """Any small change sends one run another way, by more than the target, so seeds are pooled."""
    sent, losses = zip(*(_diloco("--seed", seed, "--quantize") for seed in SEEDS), strict=True)
    full_sent, full_losses = zip(*(_diloco("--seed", seed) for seed in SEEDS), strict=True)
    share, gap = sum(sent) / sum(full_sent), sum(losses) / sum(full_losses) - 1
    each = ", ".join(f"{a / b - 1:+.1%}" for a, b in zip(losses, full_losses, strict=True))
    return Row(
        f"8-bit DiLoCo, `tiny`, {DILOCO_STEPS} steps, {len(SEEDS)} seeds",
        f"{share:.1%} of the bytes; mean `eval_loss` {gap:+.1%} from fp32's (by seed: {each})",
        "under 30% of the bytes, `eval_loss` within 2%",
        share < 0.3 and abs(gap) <= 0.02,
    )


def rows() -> Iterator[Row]:
    yield _cost_of_exact(4)
    yield _cost_of_exact(16)
    yield _quantized()


if __name__ == "__main__":
    show(rows())
