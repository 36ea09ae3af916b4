"""Failures that reach a process's root, above which there is no owner."""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
import time
from contextlib import suppress

from danaus import _actor
from danaus.actor._errors import MeshFailure, format_traceback

# The ranks of a mesh tend to fail together, and that should interrupt the program only once.
_QUIET_SECONDS = 1.0
# Not SIGINT, which a background job ignores and a program may use for something else.
_INTERRUPT = signal.SIGRTMIN + 8


class _UnhandledFault(Exception):
    pass


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Called, off the main thread, for a failure that no actor handled. Assign to replace it.

    A hook that returns discards the failure. If it raises, as this one does, the report goes to
    stderr, the main thread gets a KeyboardInterrupt, and the exit status is 1.
    """
    raise _UnhandledFault


def _say(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{text.rstrip()}\n")
        sys.stderr.flush()


class Faults:
    """Runs the hook for one failure at a time, in a thread, since it may use the runtime."""

    def __init__(self, is_client: bool) -> None:
        self._is_client = is_client
        self._last: threading.Thread | None = None
        self._lock = threading.Lock()
        self._interrupted_at = -math.inf
        self._reported: tuple[str, str] | None = None
        if is_client and signal.getsignal(_INTERRUPT) == signal.SIG_DFL:
            with suppress(ValueError):  # Only the main thread may.
                signal.signal(_INTERRUPT, signal.default_int_handler)

    def report(self, failure: MeshFailure) -> None:
        with self._lock:
            thread = threading.Thread(
                target=self._run, args=(failure, self._last), name="danaus-fault", daemon=True
            )
            try:
                thread.start()
                self._last = thread
            except RuntimeError:  # No thread can start while the interpreter exits.
                self._run(failure, None)

    def wait(self, timeout: float) -> None:
        if self._last:
            self._last.join(timeout)

    def _run(self, failure: MeshFailure, previous: threading.Thread | None) -> None:
        if previous:
            previous.join()
        try:
            sys.modules["danaus.actor"].unhandled_fault_hook(failure)
        except BaseException as error:
            self._print(failure, error)
            if not self._is_client:
                # The proc's owner gets the report, as the last lines of stderr.
                os._exit(1)
            self._end_program()

    def _print(self, failure: MeshFailure, error: BaseException) -> None:
        if self._reported == (failure.mesh_name, failure.cause):
            _say(f"Rank {failure.crashed_ranks} of {failure.mesh_name} failed in the same way.")
            return
        self._reported = (failure.mesh_name, failure.cause)
        _say(f"Unhandled failure in {failure.mesh_name}: {failure.report()}")
        if not isinstance(error, _UnhandledFault | SystemExit):
            _say(f"unhandled_fault_hook raised:\n{format_traceback(error)}")

    def _end_program(self) -> None:
        is_interactive = hasattr(sys, "ps1")
        if self._interrupted_at == -math.inf and not is_interactive:
            _actor.fail_at_exit()
        main, now = threading.main_thread(), time.monotonic()
        quiet = now - self._interrupted_at < _QUIET_SECONDS
        self._interrupted_at = now
        if quiet or not main.is_alive() or main.ident is None:
            return
        if is_interactive:
            # A notebook's kernel ignores this between cells, as it should.
            signal.pthread_kill(main.ident, signal.SIGINT)
        elif signal.getsignal(_INTERRUPT) is signal.default_int_handler:
            signal.pthread_kill(main.ident, _INTERRUPT)
        else:
            _actor.raise_in_thread(main.ident, KeyboardInterrupt)
