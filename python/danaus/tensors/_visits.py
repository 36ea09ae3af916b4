"""Messages that take distributed tensors to actors on the same procs.

The message goes straight to the actor, so it keeps its place among ordinary ones. An instruction
goes to the stream, which lends the tensors when it has made them, and waits for them to come back.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

from danaus import _actor
from danaus.actor import Endpoint, ProcMesh, context
from danaus.actor._context import TO_ENDPOINT
from danaus.actor._errors import refusal
from danaus.actor._members import Members
from danaus.errors import FullError, TooBigError
from danaus.mesh import NDSlice, Shape
from danaus.tensors._errors import misuse
from danaus.tensors._functions import CallOff, Door, Escort, Signature, Visit
from danaus.tensors._packing import pack
from danaus.tensors._places import (
    Handle,
    Place,
    check_place,
    entry,
    issue,
    place_of,
    refuse_on_tape,
)
from danaus.tensors._remote import check_propagate, expose, predict
from danaus.tensors._streams import ambient, get_active_stream
from danaus.tensors._tensor import Tensor, interned, new_handles, wrap

R = TypeVar("R")

_tickets = itertools.count()


class _Visitor:
    """The arguments of one message, checked against the procs of the actors at `nodes`."""

    def __init__(self, title: str, nodes: Sequence[int], args: Any, kwargs: Any) -> None:
        refuse_on_tape("call an actor")
        self._title, self._nodes = title, nodes
        self._packed, tensors = pack((args, kwargs), Tensor)
        self.handles = [tensor._handle for tensor in tensors]
        self.place: Place | None = None
        if self.handles:
            self.place = self.handles[0].memory.place.on(get_active_stream())
            check_place(self.handles, self.place)

    def ranks_in(self, place: Place) -> tuple[int, ...]:
        ranks = {place.engine.procs.nodes[rank]: rank for rank in place.ranks}
        if not all(node in ranks for node in self._nodes):
            raise misuse(
                "WRONG_MESH",
                f"{self._title} has actors outside {place.describe_mesh()}, where the tensors are",
            )
        return tuple(ranks[node] for node in self._nodes)

    def send(
        self,
        door: Door,
        deliver: Callable[[Escort], R],
        signature: Signature | None = None,
        outputs: Sequence[Handle] = (),
        is_spawn: bool = False,
    ) -> R:
        assert self.place is not None
        engine, target = self.place.engine, self.place.only(self.ranks_in(self.place))
        writes = signature.writes if signature else ()
        specs = tuple(spec for spec, _ in signature.results) if signature else None
        step = Visit(engine.id, self._title, door, signature is None, writes)
        expose(self.handles, writes)
        # The actor and the stream must get the visits of all threads in one order.
        with engine.lock:
            ticket = next(_tickets)
            try:
                sent = deliver(Escort(engine.id, ticket, self._packed, specs))
            except (FullError, TooBigError) as error:
                raise refusal(self._title, error) from None
            # A call that has failed already may have gone to nobody, and no lane may wait for it.
            if isinstance(sent, _actor.Call) and not is_spawn and sent.wait(0) and sent.failure():
                issue(entry(target, CallOff(engine.id).recipe(), (), (), ticket))
            else:
                issue(entry(target, step.recipe(), self.handles, outputs, ticket))
            engine.flush()
        return sent


def _doors(endpoint: Endpoint[..., Any]) -> tuple[Door, Door]:
    """The one for the message, and the one that a lane knocks on."""
    address = (endpoint._members.mesh_id, endpoint._name, endpoint._shape._layout)
    return Door.to(*address, endpoint._method.explicit_port), Door.to(*address)


def send_escorted(
    endpoint: Endpoint[..., Any],
    only: int | None,
    args: Any,
    kwargs: Any,
    deliver: Callable[[_actor.Route, Any], R],
) -> R:
    """To all the endpoint's actors, or to the one at position `only`."""
    nodes = endpoint._nodes if only is None else endpoint._nodes[only : only + 1]
    front, back = _doors(endpoint)
    route = _actor.Route(nodes, *front)
    visitor = _Visitor(endpoint._callee.title, nodes, args, kwargs)
    return visitor.send(back, lambda escort: deliver(route, ((escort,), {})))


def spawn_escorted(
    members: Members, cls: type, args: Any, kwargs: Any, deliver: Callable[[Any], R]
) -> R:
    door = Door.to(members.mesh_id, "__init__", Shape.from_extent(members.extent)._layout)
    visitor = _Visitor(f"{members.name}.__init__()", members.nodes, (cls, *args), kwargs)
    return visitor.send(
        door, lambda escort: deliver((Escort.construct, (escort,), {})), is_spawn=True
    )


def _procs_under(endpoint: Endpoint[..., Any], procs: ProcMesh) -> ProcMesh:
    """The slice of the same spawn as `procs` that the endpoint's actors are on."""
    ranks = {node: rank for rank, node in enumerate(procs._members.nodes)}
    if not all(node in ranks for node in endpoint._nodes):
        raise misuse("WRONG_MESH", f"{endpoint._callee.title} has actors outside {procs}")
    wanted = tuple(ranks[node] for node in endpoint._nodes)
    if wanted == procs._shape._ranks:
        return procs
    sizes = endpoint._shape.ndslice.sizes
    strides = [
        wanted[prod(sizes[axis + 1 :])] - wanted[0] if size > 1 else 1
        for axis, size in enumerate(sizes)
    ]
    shape = Shape(endpoint._shape.labels, NDSlice(offset=wanted[0], sizes=sizes, strides=strides))
    if shape._ranks != wanted:
        raise ValueError(f"the procs of {endpoint._callee.title} are not evenly spaced")
    return procs._with_shape(shape)


def rref(endpoint: Endpoint[..., Any], args: Any, kwargs: Any) -> Any:
    title, method = endpoint._callee.title, endpoint._method
    propagate = method.propagate
    propagate = pickle.loads(propagate) if isinstance(propagate, bytes) else propagate
    check_propagate(propagate)
    if propagate in (None, "cached"):
        raise NotImplementedError(
            f"rref cannot try {title} on its own: give the endpoint a `propagate` function"
        )
    if method.explicit_port:
        raise NotImplementedError(f"rref needs a return value, but {title} answers through a port")

    visitor = _Visitor(title, endpoint._nodes, args, kwargs)
    known = visitor.place or (None if endpoint._procs else ambient.get().place)
    procs = known.mesh if known else endpoint._procs
    if procs is None:
        raise ValueError(f"{title} is on a copy of a mesh: activate its procs before using rref")
    if visitor.place:
        visitor.ranks_in(visitor.place)
    place = place_of(_procs_under(endpoint, procs), get_active_stream())
    signature = predict(propagate, args, kwargs)
    results = interned(signature.results)
    if place is not visitor.place:
        # On fewer procs than its input, a result cannot be accounted a view of it.
        results = [(layout, memory + len(visitor.handles)) for layout, memory in results]
    outputs = new_handles(results, visitor.handles, place)
    visitor.place = place

    door, sender = _doors(endpoint)[1], context().actor_instance._port
    route = _actor.Route(endpoint._nodes, *door)

    def deliver(escort: Escort) -> None:
        route.send(sender, ((escort,), {}), 0, TO_ENDPOINT, True, (0, 0))

    visitor.send(door, deliver, signature, outputs)
    return signature.outline.fill(map(wrap, outputs), plain=True)
