"""This process's end of the runtime: its node, and the root actor that stands for it."""

from __future__ import annotations

import atexit
import contextvars
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from danaus import _actor, _debug_hook, _settings
from danaus.actor import _context, _logging, _main_thread, _runner, _stacks
from danaus.actor._async_runner import AsyncRunner
from danaus.actor._context import Context, Identity, Instance
from danaus.actor._errors import Account, ActorError, MeshFailure, whereabouts
from danaus.actor._faults import Faults
from danaus.actor._future import Future, completed, in_thread
from danaus.actor._ids import ActorId
from danaus.actor._launcher import LocalLauncher, flush_printed_lines
from danaus.actor._sync_runner import SyncRunner
from danaus.actor._watchdog import Watchdog
from danaus.errors import ClosedError, DanausError
from danaus.mesh import Extent, Point

if TYPE_CHECKING:
    from danaus.actor._addresses import TcpAddress, Trust
    from danaus.actor._lending import Lender
    from danaus.actor._proc_mesh import ProcMesh
    from danaus.actor._tunnel import Tunnel
    from danaus.actor._worker_link import WorkerLink

# At exit, actors get this long to clean up before their procs are killed (S2).
_EXIT_SECONDS = 1.0
_SEND_SECONDS = 0.5


class Process:
    def __init__(
        self, node: _actor.Node, controller: int, procs: ProcMesh, rank: Point, chain: str
    ) -> None:
        self.node = node
        self.controller = controller
        self.is_client = controller == node.id
        self.local = LocalLauncher(node)
        self.workers: set[WorkerLink] = set()
        self.lender: Lender | None = None
        # The HOST:PORT of the worker through which this client reaches the others.
        self.via: str | None = None
        self.tunnels: dict[str, Tunnel] = {}
        self.watchdog = Watchdog()
        self._listening: str | None = None
        self.bootstrapped: Future[None] = completed(None)
        self._port = node.root
        self._faults = Faults(self.is_client)
        self._server = threading.Thread(target=self._serve, name="danaus-root", daemon=True)
        self._shutdown: Future[None] | None = None
        identity = Identity(ActorId("root", *self._port.address), "root", rank, None, chain)
        self.root = Instance(identity, procs, self._port, self._fail)
        self.context = Context(self.root, rank)
        self.configure()

    def install(self) -> None:
        global _process
        _stacks.install()
        _process, _context.root = self, self.context
        sys.breakpointhook = _debug_hook.breakpointhook
        _logging.prefix_records()

    def configure(self) -> None:
        """Gives the node the settings that are now in force."""
        stop_timeout = _settings.seconds("stop_actor_timeout")
        self.node.configure(
            mailbox_bytes=_settings.value("mailbox_bytes"),
            message_bytes=_settings.value("codec_max_frame_length"),
            delivery_timeout=_settings.seconds("message_delivery_timeout"),
            stop_timeout=stop_timeout,
            exit_timeout=stop_timeout + _settings.seconds("process_exit_timeout"),
            host_timeout=_settings.limit("mesh_orphan_timeout"),
        )

    def listen(self, place: TcpAddress, trust: Trust, only_first: bool = False) -> str:
        """Accepts other hosts there, and gives the HOST:PORT that they dial."""
        with _lock:
            if not (only_first and self._listening):
                advertised = None if place.dial == place.bind else place.dial
                self._listening = self.node.listen(
                    place.bind, advertised, place.fd, trust.key_file, trust.everyone
                )
            return self._listening

    @contextmanager
    def naming_host(self) -> Iterator[int]:
        """For a `Node.locate` that is not repeated."""
        host = self.node.new_host()
        try:
            yield host
        finally:
            self.node.abandon_host(host, "it was not found")

    def flush_output(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        flushes = [worker.flush(timeout) for worker in list(self.workers)]
        self.local.flush(timeout)
        for flush in flushes:
            with suppress(TimeoutError):
                flush.exception(max(deadline - time.monotonic(), 0))
        flush_printed_lines()

    def start(self) -> None:
        self._server.start()

    def _serve(self) -> None:
        """Runs the root until it is asked to stop. Until then it blocks only to receive."""
        try:
            with suppress(ClosedError):
                while self._handle(self._port.receive(_actor.ANY, self.watchdog.patrol())):
                    pass
                self.stop_all(None)
        finally:
            if not self.is_client:
                _main_thread.release()

    def _handle(self, message: _actor.Message | None) -> bool:
        if message is None:
            return True
        if message.kind == _actor.SPAWN:
            self._spawn(message)
        elif message.kind == _actor.MESSAGE:
            threading.Thread(target=self._answer, args=(message,), daemon=True).start()
        elif message.kind == _actor.FAILURE:
            members = self.root._owned.find(message.tag)
            failure = self.root._owned.failure(message)
            if members is None or members.supervised:
                self._faults.report(failure)
        elif message.kind == _actor.UNDELIVERED:
            self.root._undelivered(message, None)
        return message.kind != _actor.STOP

    def _fail(self, account: Account) -> None:
        self._faults.report(MeshFailure("root", [0], account))

    def _spawn(self, message: _actor.Message) -> None:
        birth = pickle.loads(message.part(0))
        runner = (AsyncRunner if birth.is_async else SyncRunner)(message, birth)
        # What the bootstrap function spawns here cannot wait for it to return.
        prepared = completed(None) if message.sender[0] == self.node.id else self.bootstrapped
        thread = threading.Thread(
            target=contextvars.Context().run,
            args=(runner.run, prepared),
            name=f"actor {birth.members.name}",
            daemon=True,
        )
        self.watchdog.add(runner.vigil)
        message.reply(None)
        try:
            thread.start()
        except RuntimeError as error:
            runner.vigil.end()
            subject = birth.members.chain(message.rank)
            message.actor.finish(Account.of_exception(subject, "its thread", error).to_cause())

    def _answer(self, request: _actor.Message) -> None:
        """Runs a function of the runtime for another process."""
        with suppress(DanausError):
            try:
                function, args = request.load(0)
                request.reply(function(*args))
            except ActorError as error:
                request.reply_error(error)
            except Exception as error:
                heading = f"A request to {self.root} {whereabouts()} failed."
                request.reply_error(ActorError(error, heading))

    def stop_all(self, timeout: float | None) -> None:
        """Stops what the root owns, and the actors that live here."""
        deadline = None if timeout is None else time.monotonic() + timeout
        call = self._port.wind_down(None)
        while not call.wait(0.05) and (deadline is None or time.monotonic() < deadline):
            pass
        with suppress(ClosedError):
            while signal := self._port.receive(_actor.SIGNALS, 0):
                self._handle(signal)

    def close(self) -> None:
        global _process
        try:
            self.flush_output(_SEND_SECONDS)
        finally:
            self._port.finish(None)
            self.node.close(_SEND_SECONDS)
            for tunnel in list(self.tunnels.values()):
                tunnel.close()
            with _lock:
                if _process is self:
                    _process = _context.root = None
        self._server.join(_SEND_SECONDS)
        self._faults.wait(_EXIT_SECONDS)

    def shut_down(self, timeout: float) -> Future[None]:
        def stop_and_close() -> None:
            self.stop_all(timeout)
            self.root._owned.all_stopped("shutdown_context() was called")
            self.close()

        with _lock:
            self._shutdown = self._shutdown or in_thread(stop_and_close)
            return self._shutdown

    def exit(self) -> None:
        with suppress(KeyboardInterrupt):
            if self.is_client and self._shutdown is None:
                self.stop_all(_EXIT_SECONDS)
            elif self._shutdown is not None:
                with suppress(TimeoutError):
                    self._shutdown.exception(_EXIT_SECONDS)
        self.close()


_lock = threading.RLock()
_process: Process | None = None


def is_started() -> bool:
    return _process is not None


def process() -> Process:
    """This process's runtime. In a script, the first use makes it a client."""
    with _lock:
        if _process is not None:
            return _process
        from danaus.actor._proc_mesh import client_proc

        node = _actor.Node(ascii(os.path.basename(sys.argv[0] if sys.argv else ""))[1:-1])
        client = Process(node, node.id, client_proc(node.id), Point(0, Extent((), ())), "<root>")
        client.install()
        client.start()
        return client


def ask(nodes: tuple[int, ...], function: Callable[..., Any], *args: Any) -> _actor.Call:
    """Has the root of each node run `function`."""
    sender = _context.context().actor_instance._port
    return _actor.Route(nodes, _actor.ROOT_PORT).call(sender, (function, args))


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stops all that the client owns. A later use of the API starts a new client.

    What has not stopped after `host_timeout` seconds, or `mesh_terminate_timeout`, is killed.
    """
    client = _process
    if client is None:
        return completed(None)
    if not client.is_client:
        return completed(None, RuntimeError("only the client can call shutdown_context"))
    return client.shut_down(host_timeout or _settings.seconds("mesh_terminate_timeout"))


def _reconfigure() -> None:
    if running := _process:
        running.configure()


_settings.observers.append(_reconfigure)


@atexit.register
def _exit() -> None:
    if _process is not None:
        _process.exit()
    with suppress(KeyboardInterrupt):
        _runner.await_finished(_settings.seconds("process_exit_timeout"))


def _forget_parent() -> None:
    """The child of a fork may become a client of its own."""
    global _lock, _process
    _lock = threading.RLock()
    _process = _context.root = None
    if _context.current.get(None):
        _context.current.set(None)


os.register_at_fork(after_in_child=_forget_parent)
