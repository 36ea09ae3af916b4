"""A worker: the end of a connection that lends this machine's host agent to clients."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping

import danaus
from danaus import _actor
from danaus.actor._addresses import Trust
from danaus.actor._command import localized
from danaus.actor._connections import VERSION, Connection, PortConnection
from danaus.actor._errors import encode
from danaus.actor._future import Promise, in_thread
from danaus.actor._launcher import Event, Request
from danaus.actor._process import Process, process
from danaus.errors import ClosedError, ProtocolError

# How long killed procs get to be gone. One that is stuck in the kernel must not hold up all (M2).
_REAPING_SECONDS = 10.0


class _Client:
    """One attachment, as its worker sees it. Its procs end when it does (S2)."""

    def __init__(self, lender: Lender, connection: Connection) -> None:
        self.connection = connection
        self.procs: set[int] = set()
        self._lender = lender
        self._launcher = lender.runtime.local

    def serve(self) -> None:
        why = "its owner let go of it"
        try:
            while True:
                self._handle(*self.connection.receive())
        except (EOFError, ProtocolError) as error:
            why = f"its worker lost its owner: {error}"
        finally:
            leaving = self._lender.leaving
            for proc in list(self.procs):
                reason = f"{self._lender.name} {leaving}" if leaving else why
                self._launcher.kill(proc, f"was killed, because {reason}")
            with self._lender.changed:
                self._lender.changed.wait_for(lambda: not self.procs, _REAPING_SECONDS)
            if leaving:
                self.connection.deliver(("leaving", leaving))
            self.connection.close()
            self._lender.forget(self)

    def _handle(self, frame: object, fd: int) -> None:
        match frame:
            case ("start", Request() as request):
                self._start(request, fd)
            case ("end", int(proc), int(grace_ns)):
                self._launcher.end(proc, grace_ns)
            case ("stream", int(proc), on, int(window_ns)):
                self._launcher.stream(proc, bool(on), window_ns)
            case ("flush", float(timeout)):
                self._launcher.flush(timeout)
                self.connection.send(("flushed",))
            case ("shutdown",):
                self._lender.leave("was shut down")

    def _start(self, request: Request, listener: int) -> None:
        proc, node = request.options["id"], self._lender.runtime.node
        self.procs.add(proc)
        try:
            if listener < 0:
                listener = node.claim(proc)
                request = self._lender.adapted(request)
            self._launcher.start(request, listener, self._relay)
        except Exception as error:
            name = request.options["name"]
            text = encode(f"proc {name} could not be started by {self._lender.name}: {error}")
            node.proc_ended(proc, (_actor.DIED, text, b""))
            self._relay(Event(_actor.PROC_ENDED, proc, _actor.DIED, text, b""))
        finally:
            if listener >= 0:
                os.close(listener)

    def _relay(self, event: Event) -> None:
        self.connection.send(event)
        if event.kind == _actor.PROC_ENDED:
            with self._lender.changed:
                self.procs.discard(event.proc)
                self._lender.changed.notify_all()


class Lender:
    """`env` is for procs whose owner is elsewhere. A dedicated one's process does nothing else."""

    def __init__(self, runtime: Process, name: str, is_dedicated: bool = False) -> None:
        self.runtime = runtime
        self.name = name
        self.env: Mapping[str, str] = {}
        self.trust = Trust()
        self.changed = threading.Condition()
        self.leaving: str | None = None
        self.left = Promise[None]()
        self._is_dedicated = is_dedicated
        self._clients: set[_Client] = set()
        self._notice: str | None = None

    def admit(self, connection: Connection) -> None:
        with self.changed:
            if self.leaving:
                raise ClosedError(f"it {self.leaving}")
            client = _Client(self, connection)
            self._clients.add(client)
            if self._notice:
                connection.send(("preempted", self._notice))
            in_thread(client.serve)

    def adapted(self, request: Request) -> Request:
        """A request from another machine, whose paths may mean nothing here."""
        options = dict(request.options)
        if options["cwd"] and not os.path.isdir(options["cwd"]):
            options["cwd"] = None
        if options["output_path"]:
            os.makedirs(os.path.dirname(options["output_path"]), exist_ok=True)
        return request._replace(
            command=localized(request.command, request.any_python, self.env),
            path=request.portable_path,
            gateway=self.runtime.node.id,
            options=options,
        )

    def forget(self, client: _Client) -> None:
        with self.changed:
            self._clients.discard(client)
            self.changed.notify_all()
            if self._clients:
                return
            if self.leaving:
                self.left.complete(None)
            elif self._is_dedicated and self.runtime.local.is_idle:
                # With it go the templates, and subprocesses that left their procs (S2).
                self.runtime.node.dismiss_agent()

    def leave(self, why: str) -> None:
        """Kills all procs and tells all clients, after which `left` resolves."""
        with self.changed:
            self.leaving = self.leaving or why
            self.changed.notify_all()
            for client in self._clients:
                client.connection.hang_up()
            if not self._clients:
                self.left.complete(None)

    def give_notice(self, why: str, grace: float) -> None:
        """Tells all clients, and leaves once their procs have ended or `grace` has passed."""
        with self.changed:
            if self._notice:
                return
            self._notice = f"{why}, and will end within {grace:g} s"
            for client in self._clients:
                client.connection.send(("preempted", self._notice))
            emptied = self.changed.wait_for(
                lambda: self.leaving or not any(client.procs for client in self._clients), grace
            )
            self.leave(why if emptied else f"{why}, and its grace of {grace:g} s ran out")


def welcome(version: int, release: str, client: _actor.Address, to_worker: bool) -> _actor.Address:
    """Runs in a gateway, for a client that has been authenticated. Every version has it."""
    if version != VERSION:
        raise ProtocolError(
            f"it runs Danaus {danaus.__version__} (worker protocol {VERSION}), and this program "
            f"{release} (protocol {version})"
        )
    runtime = process()
    lender = runtime.lender if to_worker else Lender(runtime, "the controller's host")
    if lender is None:
        raise ClosedError("what listens there is a program, and not a worker")
    port = runtime.node.open_port()
    lender.admit(PortConnection(port, client))
    return port.address
