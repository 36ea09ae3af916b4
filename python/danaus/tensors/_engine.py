"""The controller's line to one mesh of procs: batches of instructions, sent ahead of their running.

Instructions are queued without a lock, by any thread and by finalizers. The queue's order is the
program's, and every proc sees its own part in that order, which is why exchanges cannot deadlock.
"""

from __future__ import annotations

import itertools
import os
import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from danaus import _actor
from danaus.actor import Future, Port, ProcMesh, SupervisionError, _actor_mesh
from danaus.actor._context import TO_ENDPOINT
from danaus.actor._future import completed
from danaus.actor._members import Callee, NthReply, Replies
from danaus.actor._process import process
from danaus.mesh import Shape
from danaus.tensors._host import NOTHING, Host
from danaus.tensors._lane import Instruction, Operation

R = TypeVar("R")

_BATCH_INSTRUCTIONS = 1024
# No instruction waits longer than this for others to join it.
_LINGER_SECONDS = 0.002
# How far the controller runs ahead of a stream, in bytes of instructions (M3).
_WINDOW_BYTES = 1 << 20
# What a message costs both sides, however little it holds.
_MESSAGE_BYTES = 1 << 9
# A signal that comes just before a wait does not end it, so none is longer than this.
_WAIT_SECONDS = 0.25

# Some ranks, and a stream on them.
Address = tuple[tuple[int, ...], int]


class Target:
    """Where an instruction runs."""

    def __init__(self, engine: Engine, ranks: tuple[int, ...], stream_number: int) -> None:
        self.engine = engine
        self.ranks = ranks
        self.stream_number = stream_number


Entry = tuple[Target, Instruction]


def partition(entries: Sequence[Entry]) -> dict[Address, list[Instruction]]:
    """Sorts instructions by stream, and by the largest sets of procs that get the same ones."""
    targets = dict.fromkeys(target for target, _ in entries)
    if len(targets) == 1:
        (only,) = targets
        return {(only.ranks, only.stream_number): [instruction for _, instruction in entries]}
    memberships: dict[tuple[int, int], list[Target]] = defaultdict(list)
    for target in targets:
        for rank in target.ranks:
            memberships[rank, target.stream_number].append(target)
    alike: dict[tuple[Target, ...], list[int]] = defaultdict(list)
    for (rank, _), its in memberships.items():
        alike[tuple(its)].append(rank)
    batches: dict[Address, list[Instruction]] = {}
    outlets: dict[Target, list[list[Instruction]]] = defaultdict(list)
    for shared, ranks in alike.items():
        batch = batches[tuple(ranks), shared[0].stream_number] = []
        for target in shared:
            outlets[target].append(batch)
    for target, instruction in entries:
        for batch in outlets[target]:
            batch.append(instruction)
    return batches


class _Window:
    """The batches of one stream that have not been reported done."""

    def __init__(self) -> None:
        self.calls: deque[tuple[_actor.Call, int]] = deque()
        self.bytes = 0

    def is_full(self) -> bool:
        return self.bytes > _WINDOW_BYTES and len(self.calls) > 1


class Engine:
    def __init__(self, procs: ProcMesh) -> None:
        members, root = procs._members, process().root
        whole = procs._with_shape(Shape.from_extent(members.extent))
        per_host = len(whole) // len(procs._hosts)
        # An owner hears of a proc's death through its own actors there, if it has any. So where
        # the root owns the procs, these actors speak for them, and otherwise they are silent (S1).
        speaks = members.owner == str(root)
        hosts = _actor_mesh.spawn(root, whole, members.name, Host, (per_host,), {}, speaks)
        self.id = hosts._members.mesh_id
        self.procs = members
        self.pending: list[Entry] = []
        # At this many pending instructions, whoever issues one calls `keep_pace`.
        self.room: float = _BATCH_INSTRUCTIONS
        self.is_armed = False
        self._sender = root._port
        self._header = hosts.run._header
        self._callee = Callee(members, "tensors")
        self.lock = threading.RLock()
        self._windows: dict[int, _Window] = defaultdict(_Window)
        self._lost: dict[int, Exception] = {}
        self._serials = itertools.count(1)
        self._is_ready = False

    def await_hosts(self) -> None:
        """A proc that is dead fails only what is later asked of it."""
        while not self._is_ready:
            with self.lock:
                lost, calls = len(self._lost), self._windows[0].calls
                self._send(tuple(range(len(self.procs.nodes))), 0, NOTHING)
                while calls and not self._is_ready:
                    calls[0][0].wait(_WAIT_SECONDS)
                    self._sweep()
                self._is_ready |= lost == len(self._lost)

    def is_over(self) -> bool:
        return self.procs.stop_reason is not None or len(self._lost) == len(self.procs.nodes)

    def arm(self) -> None:
        """Has what is pending sent soon. Safe in a finalizer."""
        self.is_armed = True
        _clerk.due.put(self)

    def keep_pace(self) -> None:
        """Sends what is pending, and waits while the procs are too far behind."""
        if _clerk.holds:
            return
        self.flush()
        while True:
            with self.lock:
                self._sweep()
                full = [window.calls[0][0] for window in self._windows.values() if window.is_full()]
            if not full:
                return
            full[0].wait(_WAIT_SECONDS)

    def flush(self) -> None:
        with self.lock:
            self.is_armed = False
            entries = self.pending[:]
            batches = partition(entries) if entries else {}
            try:
                del self.pending[: len(entries)]
                for (ranks, stream), instructions in batches.items():
                    self._send(ranks, stream, pickle.dumps(instructions, 5))
            except BaseException as error:
                # The procs may now disagree on what has been issued, and would wait for ever.
                lost = SupervisionError(f"instructions for {self.procs.name} were lost: {error!r}")
                self._lost = dict.fromkeys(range(len(self.procs.nodes)), lost) | self._lost
                raise
            self._sweep()

    def _send(self, ranks: tuple[int, ...], stream: int, batch: bytes) -> None:
        message: Any = (next(self._serials), stream, batch, False), {}
        while self.procs.stop_reason is None:
            living = [rank for rank in ranks if rank not in self._lost] if self._lost else ranks
            if not living:
                return
            call = self._route(living).call(self._sender, message)
            # A call that has failed already may have gone to nobody.
            if not (call.wait(0) and self._note_loss(call)):
                window, size = self._windows[stream], len(batch) + _MESSAGE_BYTES
                window.calls.append((call, size))
                window.bytes += size
                return

    def _note_loss(self, call: _actor.Call) -> bool:
        if failure := call.failure():
            self._lost.setdefault(self.procs.nodes.index(failure[0]), self._callee.error_of(call))
        return failure is not None

    def _sweep(self) -> None:
        for window in self._windows.values():
            while window.calls and window.calls[0][0].wait(0):
                call, size = window.calls.popleft()
                window.bytes -= size
                self._note_loss(call)
        is_behind = any(window.is_full() for window in self._windows.values())
        self.room = 0 if is_behind else _BATCH_INSTRUCTIONS

    def _route(self, ranks: Iterable[int]) -> _actor.Route:
        return _actor.Route(tuple(self.procs.nodes[rank] for rank in ranks), self.id, self._header)

    def _refusal(self, target: Target, title: str) -> SupervisionError | None:
        if self.procs.stop_reason is not None:
            text = f"{self.procs.name} was stopped: {self.procs.stop_reason}"
            return SupervisionError(f"{title} failed: {text}", title)
        lost = next((self._lost[rank] for rank in target.ranks if rank in self._lost), None)
        return SupervisionError(f"{title} failed: {lost}", title) if lost else None

    def _question(self, target: Target, operation: Operation) -> Any:
        return (next(self._serials), target.stream_number, pickle.dumps([operation], 5), True), {}

    def _start(self, target: Target, operation: Operation, title: str) -> _actor.Call | Exception:
        with self.lock:
            self.flush()
            if refusal := self._refusal(target, title):
                return refusal
            return self._route(target.ranks).call(self._sender, self._question(target, operation))

    def ask(
        self, target: Target, operation: Operation, title: str, combine: Callable[[list[Any]], R]
    ) -> Future[R]:
        """Has each proc run `operation`, after all that has been issued, and send its output."""
        call = self._start(target, operation, f"{title}()")
        if isinstance(call, Exception):
            return completed(None, call)
        return Replies(call, Callee(self.procs, title), combine)

    def ask_each(self, target: Target, operation: Operation, title: str) -> list[Future[Any]]:
        """As `ask`, with a future for each answer, in order of arrival."""
        call = self._start(target, operation, f"{title}()")
        if isinstance(call, Exception):
            return [completed(None, call)] * len(target.ranks)
        return [NthReply(call, Callee(self.procs, title), i) for i in range(len(target.ranks))]

    def ask_for(
        self, target: Target, operation: Operation, title: str, port: Port[Any], first_rank: int
    ) -> None:
        """As `ask`, with each answer going to `port`."""
        with self.lock:
            self.flush()
            if refusal := self._refusal(target, f"{title}()"):
                raise refusal
            question, reply_to = self._question(target, operation), port._address or (0, 0)
            route = self._route(target.ranks)
            route.send(self._sender, question, first_rank, TO_ENDPOINT, True, reply_to)

    def flush_unless_held(self) -> None:
        if not _clerk.holds:
            self.flush()


class _Clerk:
    """Sends what the program has left pending. It sleeps while there is nothing."""

    def __init__(self) -> None:
        self.due: SimpleQueue[Engine] = SimpleQueue()
        self.lock = threading.RLock()
        self.engines: dict[int, Engine] = {}
        self.holds = 0
        self.thread: threading.Thread | None = None

    def serve(self) -> None:
        while True:
            engine = self.due.get()
            time.sleep(_LINGER_SECONDS)
            # An engine that fails to send keeps the error for whoever asks it next.
            with suppress(Exception):
                engine.flush_unless_held()


_clerk = _Clerk()


def engine_for(procs: ProcMesh) -> Engine:
    """The first use of a mesh waits until its procs have imported torch."""
    members = procs._members
    if members.stop_reason is not None:
        raise RuntimeError(f"{procs} has been stopped: {members.stop_reason}")
    with _clerk.lock:
        engine = _clerk.engines.get(members.nodes[0])
        if engine is None:
            live = {node: each for node, each in _clerk.engines.items() if not each.is_over()}
            engine = Engine(procs)
            _clerk.engines = live | {members.nodes[0]: engine}
        if _clerk.thread is None:
            _clerk.thread = threading.Thread(target=_clerk.serve, name="danaus-clerk", daemon=True)
            _clerk.thread.start()
    engine.await_hosts()
    return engine


@contextmanager
def coalescing() -> Iterator[None]:
    """Holds operations back until the outermost block ends, then sends them as one message.

    A fetch, or a message that takes tensors to an actor, sends what came before it at once.
    """
    with _clerk.lock:
        _clerk.holds += 1
    try:
        yield
    finally:
        with _clerk.lock:
            _clerk.holds -= 1
        for engine in _clerk.engines.values():
            engine.keep_pace()


def _forget_parent() -> None:
    global _clerk
    _clerk = _Clerk()


os.register_at_fork(after_in_child=_forget_parent)
