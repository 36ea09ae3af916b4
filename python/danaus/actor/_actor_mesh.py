"""A mesh of actors, and spawning one."""

from __future__ import annotations

import linecache
import os
import pickle
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from danaus import _actor
from danaus.actor._context import Identity, Instance
from danaus.actor._definition import Actor, Interface, Method
from danaus.actor._endpoint import Endpoint, PlainMethod
from danaus.actor._escort import NeedsEscort
from danaus.actor._future import Future, completed
from danaus.actor._members import Callee, Members, Replies, nothing, stopping
from danaus.mesh import MeshTrait, Shape

if TYPE_CHECKING:
    from danaus.actor._proc_mesh import ProcMesh

A = TypeVar("A", bound=Actor)


class Birth(NamedTuple):
    """What a proc needs to run an actor, even one whose class it then fails to load."""

    members: Members
    procs: ProcMesh
    creator: Identity
    is_async: bool
    sources: dict[str, list[str]]


class ActorMesh(MeshTrait, Generic[A]):
    """Actors of one class. Each endpoint is an attribute: `mesh.method.call(...)`."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_members",
        "_methods",
        "_owner",
        "_procs",
        "_shape",
        "_spawned",
    )

    def __init__(self, members: Members, methods: dict[str, Method], shape: Shape) -> None:
        self._members = members
        self._methods = methods
        self._shape = shape
        self._owner: Instance | None = None
        self._procs: ProcMesh | None = None
        self._spawned: Future[None] | None = None

    def _with_shape(self, shape: Shape) -> Self:
        view = type(self)(self._members, self._methods, shape)
        view._procs, view._spawned = self._procs, self._spawned
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._members, self._methods, self._shape)

    def __repr__(self) -> str:
        return f"ActorMesh({self._members.kind} {self._members.name}, {self.extent})"

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._methods})

    def __getattr__(self, name: str) -> Any:
        method = None if name in ActorMesh.__slots__ else self._methods.get(name)
        if method is None:
            raise AttributeError(f"the actors have no endpoint {name!r}", name=name, obj=self)
        kind = Endpoint if method.is_endpoint else PlainMethod
        vars(self)[name] = kind(self._members, self._shape, name, method, self._procs)
        return vars(self)[name]

    @property
    def initialized(self) -> Future[None]:
        """Resolves once the procs have accepted the spawn. `__init__` may still fail."""
        return self._spawned or completed(None)

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Lets the actors handle what they have queued and clean up. The procs carry on.

        If one is still busy after `stop_actor_timeout` it is abandoned, and the future raises.
        """
        members, owner = self._members, self._owner
        if owner is None:
            raise NotImplementedError(
                f"cannot stop a slice or copy of {members.name}: it does not own it"
            )
        call = _actor.Route(members.nodes, members.mesh_id).stop(owner._port, reason)
        owner._owned.stopped(members, reason)
        return stopping(call, members, lambda: members.abandoned(call.node))


def _sources_without_files(filenames: set[str]) -> dict[str, list[str]]:
    """Such as a notebook's cells, which tracebacks and the debugger would otherwise not show."""
    cached = (name for name in filenames if name in linecache.cache and not os.path.exists(name))
    return {name: linecache.getlines(name) for name in cached}


def spawn(
    owner: Instance,
    procs: ProcMesh,
    name: str,
    cls: type[A],
    args: Any,
    kwargs: Any,
    supervised: bool = True,
) -> ActorMesh[A]:
    if not isinstance(name, str):
        raise TypeError(f"spawn takes a name and then a class, but the name is {name!r}")
    interface = Interface(cls)
    if taken := [each for each in interface.endpoints if hasattr(ActorMesh, each)]:
        raise ValueError(f"{cls.__name__} has endpoints whose names ActorMesh uses: {taken}")
    interface.check_init(*args, **kwargs)

    shape, nodes = procs._shape._dense, procs._members.nodes_of(procs._shape)
    kind = f"{cls.__module__}.{cls.__name__}"
    members = Members(owner._port.node.mesh_id(), kind, name, nodes, shape.extent, str(owner))
    sources = _sources_without_files(interface.filenames())
    birth = pickle.dumps(Birth(members, procs, owner, interface.is_async, sources))
    members.supervised = supervised
    owner._owned.add(members)
    try:
        route = _actor.Route(nodes, members.mesh_id, birth)
        try:
            call = route.spawn(owner._port, (cls, args, kwargs), name)
        except NeedsEscort:
            from danaus.tensors._visits import spawn_escorted

            call = spawn_escorted(
                members, cls, args, kwargs, lambda value: route.spawn(owner._port, value, name)
            )
    except BaseException:
        owner._owned.retire(members)
        raise
    mesh: ActorMesh[A] = ActorMesh(members, interface.methods(), shape)
    mesh._owner, mesh._procs = owner, procs
    mesh._spawned = Replies(call, Callee(members, "__init__"), nothing)
    return mesh
