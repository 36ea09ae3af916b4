"""Starting and ending processes through this machine's host agent, and hearing from it."""

from __future__ import annotations

import os
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from danaus import _actor, _link
from danaus.actor._command import BootstrapCommand, launch_options
from danaus.actor._errors import encode
from danaus.errors import ClosedError, DanausError

FLUSH_SECONDS = 10.0
# A proc's payload is this and then its papers.
GATEWAY = struct.Struct("Q")
_NUMBERS = struct.Struct("QQ")


class Event(NamedTuple):
    """`number` is a pid, a kind of cause, or nanoseconds of a window or of grace, by `kind`."""

    kind: int
    proc: int
    number: int
    text: bytes
    detail: bytes


class Request(NamedTuple):
    """One proc. `options` has the arguments of `Node.start_proc` that no host chooses.

    Another machine uses `portable_path`, its own gateway and, with `any_python`, its interpreter.
    """

    command: BootstrapCommand
    any_python: bool
    preload: Sequence[str]
    path: Sequence[str]
    portable_path: Sequence[str]
    controller: int
    gateway: int
    papers: bytes
    options: dict[str, Any]


Watcher = Callable[[Event], None]


class Launcher(Protocol):
    """One host's processes."""

    def reserve(self) -> tuple[int, int]:
        """The id of a proc to come, and its listener or -1."""

    def start(self, request: Request, listener: int, watcher: Watcher) -> None:
        """Unless it raises, `watcher` gets the proc's events, of which PROC_ENDED is the last."""

    def end(self, proc: int, grace_ns: int) -> None: ...

    def stream(self, proc: int, on: bool, window_ns: int) -> None: ...


def print_lines(event: Event) -> None:
    from danaus.actor import _logs

    name = event.detail.decode(errors="replace")
    _logs.on_lines(name, event.kind == _actor.PROC_STDERR, event.text, event.number)


def flush_printed_lines() -> None:
    if logs := sys.modules.get("danaus.actor._logs"):
        logs.flush()


def _place_in_network() -> dict[bytes, bytes]:
    """What this process has learnt from attaching to other hosts."""
    interface = _link.interface()
    variables = {b"DANAUS_INTERFACE": interface.encode()} if interface else {}
    return variables | ({b"DANAUS_TRUST_ALL_CONNECTIONS": b"1"} if _link.trusts_everyone() else {})


class LocalLauncher:
    def __init__(self, node: _actor.Node) -> None:
        self._node = node
        self._watchers: dict[int, Watcher] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.reserve = node.reserve
        # Consecutive procs of a mesh tend to run the same command.
        self._prepared: tuple[object, dict[str, Any]] = (None, {})

    @property
    def is_idle(self) -> bool:
        return not self._watchers

    def watch(self, proc: int, watcher: Watcher | None) -> None:
        """Also for a proc on another host, whose PROC_STOPPING comes from this node."""
        with self._lock:
            if watcher is None:
                self._watchers.pop(proc, None)
                return
            self._watchers[proc] = watcher
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="danaus-procs", daemon=True)
                self._thread.start()

    def start(self, request: Request, listener: int, watcher: Watcher) -> None:
        command, options = self._prepared
        if command is not request.command:
            inherited = {**_place_in_network(), **os.environb}
            options = launch_options(
                request.command, inherited, request.preload, request.path, request.controller
            )
            self._prepared = (request.command, options)
        proc = request.options["id"]
        payload = GATEWAY.pack(request.gateway) + request.papers
        self.watch(proc, watcher)
        try:
            self._node.start_proc(listener, payload=payload, **options, **request.options)
        except BaseException:
            self.watch(proc, None)
            raise

    def end(self, proc: int, grace_ns: int) -> None:
        self._node.end_proc(proc, grace_ns)

    def kill(self, proc: int, cause: str) -> None:
        """Unlike `end`, this is a fault."""
        self._node.kill_proc(proc, encode(cause))

    def stream(self, proc: int, on: bool, window_ns: int) -> None:
        self._node.stream_output(proc, on, window_ns)

    def flush(self, timeout: float) -> None:
        """Waits until what the procs have written has been passed on."""
        if self._thread is None or not self._node.flush_output(timeout):
            return
        node, port = self._node.proc_events.address
        with suppress(DanausError):
            _actor.Route((node,), port).call(self._node.root, None).wait(timeout)

    def _run(self) -> None:
        port = self._node.proc_events
        with suppress(ClosedError):
            while True:
                if message := port.receive(_actor.MAIL, None):
                    self._handle(message)

    def _handle(self, message: _actor.Message) -> None:
        if message.reply_to:
            message.reply(None)
            return
        proc, number = _NUMBERS.unpack(message.part(0))
        event = Event(message.tag, proc, number, message.part(1), message.part(2))
        watcher = self._watchers.get(proc)
        if event.kind == _actor.PROC_ENDED:
            self.watch(proc, None)
        if watcher:
            watcher(event)
        elif event.kind in (_actor.PROC_STDOUT, _actor.PROC_STDERR):
            print_lines(event)
