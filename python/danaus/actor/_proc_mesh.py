"""A mesh of processes."""

from __future__ import annotations

import logging
import threading
import time
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

from danaus import _actor, _settings
from danaus.actor import _actor_mesh, _logging
from danaus.actor._context import Instance, context
from danaus.actor._definition import Actor
from danaus.actor._errors import Account
from danaus.actor._future import Future, Promise, in_thread
from danaus.actor._launcher import FLUSH_SECONDS, Event, Launcher, print_lines
from danaus.actor._members import Callee, Members, Replies, nothing, stopping
from danaus.actor._process import ask, process
from danaus.actor._tensor_methods import TensorMethods
from danaus.mesh import Extent, Shape

if TYPE_CHECKING:
    from danaus.actor._host_mesh import HostMesh

A = TypeVar("A", bound=Actor)

# How the host agent ends the account of a proc that outstayed its grace.
_OVERSTAYED = b"because it did not exit in time"


class Papers(NamedTuple):
    """What each proc of a mesh is told at birth."""

    procs: ProcMesh
    controller: int
    argv: list[str]
    path: list[str]
    prefix: str
    settings: dict[str, Any]
    bootstrap: bytes | None


class Launch:
    """What the spawner knows of its procs, from their hosts."""

    def __init__(self, owner: Instance, nodes: tuple[int, ...]) -> None:
        self.owner = owner
        self.pids = Promise[list[int]]()
        self.streams = False
        self._nodes = nodes
        self._pids: dict[int, int] = {}
        self._ends: dict[int, Event] = {}
        self._all_ended = threading.Event()

    def on_event(self, event: Event) -> None:
        if event.kind in (_actor.PROC_STDOUT, _actor.PROC_STDERR):
            print_lines(event)
        elif event.kind != _actor.PROC_STOPPING and event.proc not in self._pids:
            self._pids[event.proc] = event.number if event.kind == _actor.PROC_STARTED else 0
            if len(self._pids) == len(self._nodes):
                self.pids.complete([self._pids[node] for node in self._nodes])
        if event.kind == _actor.PROC_ENDED:
            self._ends[event.proc] = event
            if len(self._ends) == len(self._nodes):
                self._all_ended.set()

    def overstayer(self, members: Members) -> Account | None:
        """For procs that have ended, whose events are at most a moment behind that news."""
        self._all_ended.wait(FLUSH_SECONDS)
        for rank, node in enumerate(self._nodes):
            if (end := self._ends.get(node)) and end.text.endswith(_OVERSTAYED):
                return Account.of_cause(members.chain(rank), (end.number, end.text, end.detail))
        return None


def _await_bootstrap() -> None:
    process().bootstrapped.get()


def _flush_output() -> None:
    process().flush_output(FLUSH_SECONDS)


class ProcMesh(TensorMethods):
    """Processes that run actors. They last until they are stopped or their owner ends."""

    def __init__(self, members: Members, hosts: HostMesh, forwards: bool, shape: Shape) -> None:
        self._members = members
        self._hosts = hosts
        self._forwards = forwards
        self._shape = shape
        self._launch: Launch | None = None

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._members, self._hosts, self._forwards, shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcMesh, (self._members, self._hosts, self._forwards, self._shape)

    def __repr__(self) -> str:
        return f"ProcMesh({self._members.name}, {self.extent})"

    def _host_of(self, rank: int) -> int:
        """As a position in `_hosts`."""
        return rank // (len(self._members.nodes) // len(self._hosts))

    def _launchers(self) -> list[tuple[int, Launcher]]:
        nodes, hosts = self._members.nodes, self._hosts
        return [(nodes[rank], hosts._launcher(self._host_of(rank))) for rank in self._shape._ranks]

    def _owned_launch(self, action: str) -> Launch:
        if self._launch is None:
            raise ValueError(
                f"{action} needs the ProcMesh that spawn_procs returned: "
                "a slice or a copy does not own its procs"
            )
        return self._launch

    def spawn(self, name: str, Class: type[A], *args: Any, **kwargs: Any) -> A:
        """Makes `Class(*args, **kwargs)` in each proc, owned by the caller, without waiting.

        The result is an `ActorMesh`. It is typed as `Class`, so that its calls are checked.
        """
        owner = context().actor_instance
        process().configure()
        return cast(A, _actor_mesh.spawn(owner, self, name, Class, args, kwargs))

    @property
    def initialized(self) -> Future[bool]:
        """Resolves to True once the procs are up and `bootstrap` has run."""
        call = ask(self._members.nodes_of(self._shape), _await_bootstrap)
        return Replies(call, Callee(self._members, "initialized"), lambda _: True)

    @property
    def pids(self) -> Future[list[int]]:
        """By rank, even for procs that have died. One that never started has 0."""
        return self._owned_launch("pids").pids

    @property
    def host_mesh(self) -> HostMesh:
        """The host of a mesh of one proc."""
        if len(self) != 1:
            raise NotImplementedError(f"host_mesh needs a mesh of 1 proc, not of {len(self)}")
        return self._hosts._one(self._host_of(self._shape._ranks[0]))

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stops the actors, and lets the processes exit. Resolves when they are gone.

        If that timed out, so that an actor was abandoned or a process killed, the future raises.
        """
        return self._stop(self._owned_launch("stop"), reason, is_gentle=True)

    def _stop(self, launch: Launch, reason: str, is_gentle: bool) -> Future[None]:
        members, owner = self._members, launch.owner
        earliest_force = time.monotonic() + _settings.seconds("stop_actor_timeout")
        call = _actor.Route(members.nodes, _actor.ROOT_PORT).stop(owner._port, reason)
        meshes = owner._owned.procs_stopped(members, reason)

        def timed_out() -> Account | None:
            if not is_gentle:
                return None
            if account := next(filter(None, (each.abandoned(call.node) for each in meshes)), None):
                return account
            return launch.overstayer(members) if time.monotonic() >= earliest_force else None

        gone = stopping(call, members, timed_out)
        if not launch.streams:
            return gone

        def wait_and_flush() -> None:
            gone.exception()
            _flush_output()
            gone.get()

        return in_thread(wait_and_flush)

    def kill(self) -> Future[None]:
        """Ends the processes with SIGKILL, which is no fault. Resolves when they are gone."""
        gone = self._stop(self._owned_launch("kill"), "killed by its owner", is_gentle=False)
        for node, launcher in self._launchers():
            launcher.end(node, 0)
        return gone

    async def __aenter__(self) -> Self:
        if self._members.stop_reason is not None:
            raise RuntimeError(f"{self} has already been stopped")
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._members.stop_reason is None:
            await self.stop()

    async def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> None:
        """Sets whether output is streamed to the client, how it is merged, and the log level."""
        from danaus.actor import _logs

        window_ns = _logs.check_options(
            stream_to_client, aggregate_window_sec, level, self._forwards
        )
        call = ask(self._members.nodes_of(self._shape), _logging.set_level, level)
        await Replies(call, Callee(self._members, "logging_option"), nothing)
        if not self._forwards:
            return
        # What was written before this call follows the old options.
        await in_thread(_flush_output)
        for node, launcher in self._launchers():
            launcher.stream(node, stream_to_client, window_ns)
        await in_thread(_flush_output)
        if self._launch:
            self._launch.streams = True
        _logs.flush_after_cells(_flush_output)


def client_proc(node: int) -> ProcMesh:
    from danaus.actor._host_mesh import local_host

    extent = Extent((), ())
    members = Members(0, "procs", "client", (node,), extent, "<root>")
    return ProcMesh(members, local_host(), False, Shape.from_extent(extent))
