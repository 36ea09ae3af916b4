"""What `--exact` costs, and what `--quantize` saves."""

from collections.abc import Iterator

import training
from danaus.train.presets import PRESETS
from report import Row, show

DILOCO_STEPS = 300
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


def rows() -> Iterator[Row]:
    yield _cost_of_exact(4)
    yield _cost_of_exact(16)
    (sent, loss), (full_sent, full_loss) = _diloco("--quantize"), _diloco()
    yield Row(
        f"8-bit DiLoCo, `tiny`, {DILOCO_STEPS} steps",
        f"{sent / full_sent:.1%} of the bytes; `eval_loss` {loss:.4f}, and {full_loss:.4f} in fp32",
        "under 30% of the bytes, `eval_loss` within 2%",
        sent < 0.3 * full_sent and abs(loss - full_loss) <= 0.02 * full_loss,
    )


if __name__ == "__main__":
    show(rows())
