"""A run's `events.jsonl`."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

from danaus.errors import UsageError
from danaus.replicas.job import Event

FORMAT = 1
"""It is in the first event, the controller's start."""
_MAX_PENDING_BYTES = 64 << 20


def read(out: Path) -> Iterator[Event]:
    """The events so far, passing over any line that a crash or a full disk has torn."""
    with contextlib.suppress(FileNotFoundError), (out / "events.jsonl").open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(event := json.loads(line), dict) and {"t", "event"} <= event.keys():
                    yield event


def check_format(out: Path) -> None:
    """Raises UsageError for the events of a later version."""
    written = next(read(out), {}).get("format", FORMAT)
    if written != FORMAT:
        path = out / "events.jsonl"
        raise UsageError(f"{path} has format {written!r}; this Danaus reads {FORMAT}")


class Journal:
    """Appends events. What a full disk refuses is kept, and written when there is room."""

    def __init__(self, out: Path) -> None:
        self.path = out / "events.jsonl"
        self.error: OSError | None = None
        self._file = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        size = os.fstat(self._file).st_size
        torn = size > 0 and os.pread(self._file, 1, size - 1) != b"\n"
        self._pending = bytearray(b"\n" if torn else b"")

    def write(self, event: Event) -> None:
        if len(self._pending) < _MAX_PENDING_BYTES:
            self._pending += json.dumps({k: finite(v) for k, v in event.items()}).encode() + b"\n"
        self._flush()

    def close(self) -> None:
        self._flush()
        os.close(self._file)

    def _flush(self) -> None:
        try:
            while self._pending:
                del self._pending[: os.write(self._file, self._pending)]
            self.error = None
        except OSError as error:
            self.error = error


def finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
