"""A run's curves as TensorBoard's event files."""

import contextlib
from pathlib import Path

from danaus.replicas.job import Event
from danaus.replicas.progress import Progress


class TensorBoard:
    """Its failures are not the run's: `events.jsonl` has all that it writes."""

    def __init__(self, out: Path, progress: Progress) -> None:
        from tensorboard.summary import Writer

        self._progress = progress
        self._writer = Writer(str(out / "tensorboard"))

    def show(self, event: Event) -> None:
        scalars = {}
        if event["event"] == "commit":
            scalars = {
                "train/loss": event["loss"],
                "train/tokens_per_second": self._progress.tokens_per_second or None,
                "replicas/active": len(event["replicas"]),
                "replicas/failures": self._progress.failures,
            }
        elif event["event"] == "eval":
            scalars = {"eval/loss": event["eval_loss"]}
        for tag, value in scalars.items():
            if value is not None:
                with contextlib.suppress(OSError):
                    self._writer.add_scalar(tag, value, event["step"], wall_time=event["t"])

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()
