"""A pdb in an actor, whose terminal is at the other end of the controller."""

from __future__ import annotations

import asyncio
import bdb
import io
import itertools
import linecache
import os
import pdb
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from types import FrameType

from danaus import _debug_hook
from danaus.actor import context
from danaus.debugger._parked import Stop

# A parked async actor blocks its loop on purpose.
warnings.filterwarnings("ignore", category=UserWarning, module=r"danaus\.(debugger\.|_debug_hook)")

# Stepping out of an endpoint must not stop in the machinery that called it.
_RUNTIME = ("danaus.*", "asyncio.*", "contextlib", "opentelemetry.*", "importlib.*")

_numbers = itertools.count()


def _invocation() -> object:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return task or threading.get_ident()


class _Input(io.StringIO):
    def __init__(self, read_line: Callable[[], str]) -> None:
        super().__init__()
        self._read_line = read_line

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._read_line() + "\n"


class Session(pdb.Pdb):
    """Lasts from an invocation's first breakpoint to its end."""

    def __init__(self) -> None:
        self._output = io.StringIO()
        super().__init__(
            stdin=_Input(self._read_line),
            stdout=self._output,
            skip=_RUNTIME,
            nosigint=True,
            readrc=False,
        )
        self.prompt = ""
        self._actor = context().actor_instance
        self._id = f"{self._actor.actor_id}/{next(_numbers)}"
        self._controller = _debug_hook.debug_controller()

    @staticmethod
    def current() -> Session:
        invocation = _invocation()
        if invocation not in _debug_hook.sessions:
            _debug_hook.sessions[invocation] = Session()
            if isinstance(invocation, asyncio.Task):
                # The runtime does not report the end of a task that the actor made itself.
                invocation.add_done_callback(lambda task: Session._end(task, None))
        return _debug_hook.sessions[invocation]

    @staticmethod
    def end_current(error: BaseException | None) -> None:
        Session._end(_invocation(), error)

    @staticmethod
    def _end(invocation: object, error: BaseException | None) -> None:
        session = _debug_hook.sessions.pop(invocation, None)
        if session is None:
            return
        sys.settrace(None)
        if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit):
            session.message("".join(traceback.format_exception(error)) + "Post-mortem:")
            session.reset()
            session.interaction(None, error.__traceback__)
            sys.settrace(None)
        session.clear_all_breaks()
        session._controller.end.broadcast(session._id, session._take_output())

    def _take_output(self) -> str:
        output = self._output.getvalue()
        self._output.seek(0)
        self._output.truncate()
        return output

    def _read_line(self) -> str:
        frame, line = self.stack[self.curindex]
        stop = Stop(
            name=self._actor.name,
            point=self._actor.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            node=self._actor._port.node.id,
            function=frame.f_code.co_qualname,
            line=line,
        )
        return self._controller.read_line.call_one(self._id, stop, self._take_output()).get()

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        # Pdb shows each frame before it can be listed, so this is where source is first needed.
        frame, _ = frame_lineno
        filename = frame.f_code.co_filename
        if not linecache.getlines(filename, frame.f_globals):
            lines = self._controller.source.call_one(filename).get()
            for name in (filename, self.canonic(filename)):
                linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        return super().format_stack_entry(frame_lineno, lprefix)

    def do_clear(self, arg: str) -> bool | None:
        """cl(ear) [filename:lineno | bpnumber ...]: clears those breakpoints, or all."""
        if arg:
            return super().do_clear(arg)
        # Pdb would ask for confirmation on the proc's own standard input.
        self.clear_all_breaks()
        return None

    do_cl = do_clear

    def do_interact(self, arg: str) -> None:
        """interact: is not offered, as it would read the proc's own standard input."""
        self.error("interact is not offered here: type statements at this prompt")

    def do_release(self, arg: str) -> bool | None:
        """release: clears all breakpoints and continues."""
        self.clear_all_breaks()
        return self.do_continue("")
