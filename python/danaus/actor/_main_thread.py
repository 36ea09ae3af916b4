"""A proc's main thread, which is free for work that Python allows nowhere else."""

import contextvars
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

R = TypeVar("R")

_jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
_in_proc = False


def serve(start: Callable[[], None]) -> None:
    """Calls `start`, then runs jobs until `release`."""
    global _in_proc
    _in_proc = True
    start()
    while job := _jobs.get():
        job()


def release() -> None:
    _jobs.put(None)


def run_on_main_thread(function: Callable[[], R]) -> R:
    """Runs `function` on this proc's main thread, where it may set signal handlers, and waits.

    It keeps the caller's context, and whatever it raises is raised here. Other actors carry on.
    """
    if threading.current_thread() is threading.main_thread():
        return function()
    if not _in_proc:
        raise RuntimeError(
            "run_on_main_thread needs a proc: a client's main thread is its script's"
        )
    context = contextvars.copy_context()
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def job() -> None:
        try:
            outcome.put((context.run(function), None))
        except BaseException as error:
            outcome.put((None, error))

    _jobs.put(job)
    value: R
    value, error = outcome.get()
    if error is None:
        return value
    raise error
