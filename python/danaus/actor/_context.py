"""Which actor the running code belongs to."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from danaus import _actor, _failure_log
from danaus.actor._errors import Account, MeshFailure, UndeliverableMessage
from danaus.actor._ids import ActorId, ProcId
from danaus.actor._members import Members
from danaus.mesh import Point

if TYPE_CHECKING:
    from danaus.actor._host_mesh import HostMesh
    from danaus.actor._proc_mesh import ProcMesh

# A failure may still be on its way when its mesh is stopped, so that many are remembered.
_ENDED_MESHES = 64
# The tag of a message to an endpoint. Those to channels have only the bits of a reply.
TO_ENDPOINT = 1 << 8


class Identity:
    """Who an actor is, and who spawned it. `str` gives the ownership chain."""

    def __init__(
        self, actor_id: ActorId, class_name: str, rank: Point, creator: Identity | None, chain: str
    ) -> None:
        self.actor_id = actor_id
        self.class_name = class_name
        self.rank = rank
        self.creator = creator
        self._chain = chain

    @property
    def name(self) -> str:
        return self.actor_id.actor_name

    @property
    def proc_id(self) -> ProcId:
        return self.actor_id.proc_id

    def __repr__(self) -> str:
        return self._chain

    def __reduce__(self) -> tuple[Any, ...]:
        return Identity, (self.actor_id, self.class_name, self.rank, self.creator, self._chain)


class Owned:
    """The meshes that one actor has spawned, so that their failures can be named."""

    def __init__(self) -> None:
        self._live: dict[int, Members] = {}
        self._ended: deque[Members] = deque(maxlen=_ENDED_MESHES)

    def add(self, members: Members) -> None:
        self._live[members.mesh_id] = members

    def find(self, mesh_id: int) -> Members | None:
        members = self._live.get(mesh_id)
        return members or next((m for m in list(self._ended) if m.mesh_id == mesh_id), None)

    def retire(self, members: Members) -> None:
        if members.mesh_id in self._live:
            self._ended.append(members)
            self._live.pop(members.mesh_id, None)

    def stopped(self, members: Members, reason: str) -> None:
        members.stop_reason = members.stop_reason or reason
        self.retire(members)

    def procs_stopped(self, procs: Members, reason: str) -> list[Members]:
        """Covers the meshes that lived only there, and the procs. Gives them all."""
        nodes = set(procs.nodes)
        there = [each for each in list(self._live.values()) if nodes.issuperset(each.nodes)]
        there = [*(members for members in there if members is not procs), procs]
        for members in there:
            self.stopped(members, reason)
        return there

    def all_stopped(self, reason: str) -> None:
        for members in list(self._live.values()):
            self.stopped(members, reason)

    def failure(self, signal: _actor.Message) -> MeshFailure:
        members, rank = self.find(signal.tag), signal.rank
        if members is None:
            return MeshFailure("(stopped)", [rank], Account.of_cause("an actor", signal.cause))
        account = members.ended[rank] = Account.of_cause(members.chain(rank), signal.cause)
        if len(members.ended) == len(members.nodes):
            self.retire(members)
        failure = MeshFailure(members.name, [rank], account)
        _failure_log.record(failure)
        return failure


class Instance(Identity):
    """A running actor. `proc_mesh` is the mesh that it was spawned on."""

    def __init__(
        self,
        identity: Identity,
        proc_mesh: ProcMesh,
        port: _actor.Port,
        fail: Callable[[Account], None],
    ) -> None:
        vars(self).update(vars(identity))
        self.proc_mesh = proc_mesh
        self._port = port
        self._fail = fail
        self._owned = Owned()

    @property
    def proc(self) -> ProcMesh:
        """Its own process, as a mesh with no dimensions."""
        return self.proc_mesh.slice(**self.rank)

    def abort(self, reason: str | None = None) -> None:
        """Fails this actor. Its owner is told."""
        self._fail(Account.of_event(self, f"aborted: {reason or 'no reason was given'}"))

    def kill(self, reason: str | None = None) -> None:
        """Fails this actor. Its owner is told."""
        self._fail(Account.of_event(self, f"killed: {reason or 'no reason was given'}"))

    def stop(self, reason: str | None = None) -> None:
        """Stops this actor and what it owns, after the messages that it already has."""
        node, port = self._port.address
        _actor.Route((node,), port).stop(self._port, reason or "it stopped itself")

    def _undelivered(
        self, signal: _actor.Message, hook: Callable[[UndeliverableMessage], object] | None
    ) -> None:
        node, port = signal.sender
        members = self._owned.find(port)
        dest = members.chain(members.nodes.index(node)) if members else ActorId("port", node, port)
        error = Account.of_cause("the receiver", signal.cause).report
        message = UndeliverableMessage(str(self.actor_id), str(dest), error)
        if hook and hook(message):
            return
        if signal.tag != TO_ENDPOINT:
            logging.getLogger("danaus").warning("%r", message)
        elif hook or members is None:
            # An owner hears of its actor's end once (S1), and not again for each lost message.
            self._fail(Account.of_event(self, repr(message)))


class Context:
    """`message_rank` is the actor's place in the mesh or slice that the message was sent to."""

    __slots__ = ("actor_instance", "message_rank")

    def __init__(self, actor_instance: Instance, message_rank: Point) -> None:
        self.actor_instance = actor_instance
        self.message_rank = message_rank


current: ContextVar[Context | None] = ContextVar("danaus.actor.context")
# The context of code that belongs to no actor; None until the runtime starts.
root: Context | None = None


def context() -> Context:
    """Describes the calling actor, or outside any actor the process's root."""
    return current.get(None) or root or _start_client()


def _start_client() -> Context:
    from danaus.actor._process import process

    return process().context


def _in_actor() -> bool:
    return current.get(None) is not None


def current_rank() -> Point:
    """This actor's place in the mesh or slice that the current message was sent to."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """The sizes of the mesh or slice that the current message was sent to."""
    return dict(context().message_rank.extent)


def current_actor_name() -> str:
    return str(context().actor_instance.actor_id)


def this_proc() -> ProcMesh:
    """The caller's own process. Actors spawned on it share that process."""
    return context().actor_instance.proc


def this_host() -> HostMesh:
    """The caller's own machine, as a mesh with no dimensions."""
    return this_proc().host_mesh
