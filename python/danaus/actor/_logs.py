"""The controller's end of log streaming: labels the procs' lines, merges them, and prints them."""

import re
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable

# What may wait to be printed. Past that, lines are counted and dropped, since the runtime's thread
# that brings them also brings the news of deaths, and must not wait for a slow terminal.
_QUEUE_BYTES = 32 << 20
# A window that holds this many kinds of line ends early.
_GROUPS = 1000
_FLUSH_PATIENCE_SECONDS = 10.0
# Lines are alike when they differ only in numbers, or in at most one word in five.
_NUMBER = re.compile(r"\b(?:0x)?[0-9a-f]*\d[0-9a-f]*\b|\d+")
_WORDS_PER_DIFFERENCE = 5
_RANKED_NAME = re.compile(r"(.*)\[(\d+)\]", re.DOTALL)


def check_options(
    stream_to_client: bool, aggregate_window_sec: float | None, level: int, forwarding: bool
) -> int:
    """Checks the arguments of `logging_option`, and returns the window in nanoseconds, or 0."""
    if not 0 <= level <= 255:
        raise ValueError(f"the logging level is {level}, but must be from 0 to 255")
    if aggregate_window_sec is not None:
        if not stream_to_client:
            raise RuntimeError("aggregate_window_sec needs stream_to_client=True")
        if not 0 <= aggregate_window_sec < 1e9:
            raise ValueError(f"aggregate_window_sec is {aggregate_window_sec}, not a duration")
    if stream_to_client and not forwarding:
        warnings.warn(
            "stream_to_client has no effect: "
            "call configure(enable_log_forwarding=True) before the procs are spawned",
            stacklevel=3,
        )
    return round((aggregate_window_sec or 0) * 1e9)


def _label(proc_name: str) -> str:
    ranked = _RANKED_NAME.fullmatch(proc_name)
    return f"[{ranked[1]}] [{ranked[2]}]" if ranked else f"[{proc_name}]"


def _alike(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    if len(a) != len(b):
        return False
    return sum(x != y for x, y in zip(a, b, strict=True)) <= len(a) // _WORDS_PER_DIFFERENCE


class _Window:
    """The lines of one stream since the window opened: the first of each kind, with a count."""

    def __init__(self, closes_at: float) -> None:
        self.closes_at = closes_at
        self._firsts: dict[tuple[str, ...], str] = {}
        self._counts: dict[tuple[str, ...], int] = {}

    def add(self, label: str, line: str) -> None:
        kind = tuple(_NUMBER.sub("0", line).split())
        if kind not in self._counts:
            kind = next((known for known in self._counts if _alike(known, kind)), kind)
        self._firsts.setdefault(kind, f"{label} {line}")
        self._counts[kind] = self._counts.get(kind, 0) + 1

    def is_full(self) -> bool:
        return len(self._counts) >= _GROUPS

    def text(self) -> str:
        return "".join(
            f"[{count} similar log lines] {self._firsts[kind]}\n"
            for kind, count in self._counts.items()
        )


def _write(is_stderr: bool, text: str) -> None:
    stream = sys.stderr if is_stderr else sys.stdout
    try:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except (OSError, ValueError, AttributeError):
        # The stream is closed or missing, so there is nowhere to say so either.
        pass


class _Printer:
    """Prints from a thread of its own, which starts with the first line."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[str, bool, bytes, int] | threading.Event] = deque()
        self._queued_bytes = 0
        self._dropped_lines = 0
        self._thread: threading.Thread | None = None
        self._windows: dict[tuple[bool, int], _Window] = {}

    def on_lines(self, proc_name: str, is_stderr: bool, text: bytes, window_ns: int) -> None:
        """Queues whole lines of a proc. Never waits for them to be printed."""
        with self._changed:
            if self._queued_bytes + len(text) > _QUEUE_BYTES:
                self._dropped_lines += text.count(b"\n")
                return
            self._queued_bytes += len(text)
            self._queue.append((proc_name, is_stderr, text, window_ns))
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="danaus-logs", daemon=True)
                self._thread.start()

    def flush(self) -> None:
        """Prints all that has been queued, and closes the windows."""
        done = threading.Event()
        with self._changed:
            if self._thread is None or not self._thread.is_alive():
                return
            self._queue.append(done)
            self._changed.notify()
        done.wait(_FLUSH_PATIENCE_SECONDS)

    def _run(self) -> None:
        while True:
            item = self._take()
            if isinstance(item, threading.Event):
                self._close_windows(lambda _: True)
                item.set()
            elif item is not None:
                self._print(*item)
            self._close_windows(lambda window: window.closes_at <= time.monotonic())

    def _take(self) -> tuple[str, bool, bytes, int] | threading.Event | None:
        closings = [window.closes_at - time.monotonic() for window in self._windows.values()]
        with self._changed:
            self._changed.wait_for(lambda: self._queue, min(closings, default=None))
            item = self._queue.popleft() if self._queue else None
            if isinstance(item, tuple):
                self._queued_bytes -= len(item[2])
            dropped, self._dropped_lines = self._dropped_lines, 0
        if dropped:
            _write(True, f"danaus: dropped {dropped} log lines that came too fast to print\n")
        return item

    def _print(self, proc_name: str, is_stderr: bool, text: bytes, window_ns: int) -> None:
        label = _label(proc_name)
        lines = text.decode(errors="replace").removesuffix("\n").split("\n")
        if not window_ns:
            _write(is_stderr, "".join(f"{label} {line}\n" for line in lines))
            return
        key = (is_stderr, window_ns)
        for line in lines:
            if key not in self._windows:
                self._windows[key] = _Window(time.monotonic() + window_ns / 1e9)
            self._windows[key].add(label, line)
            self._close_windows(_Window.is_full)

    def _close_windows(self, is_due: Callable[[_Window], bool]) -> None:
        for key in [key for key, window in self._windows.items() if is_due(window)]:
            _write(key[0], self._windows.pop(key).text())


_printer = _Printer()
on_lines = _printer.on_lines
flush = _printer.flush

_cell_callbacks: set[Callable[[], None]] = set()


def flush_after_cells(callback: Callable[[], None]) -> None:
    """Under IPython, runs `callback` after each cell, so that lines appear below their own."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is not None and callback not in _cell_callbacks:
        _cell_callbacks.add(callback)
        shell.events.register("post_run_cell", lambda _result: callback())
