"""Calling an endpoint on a mesh: the adverbs."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, ParamSpec, TypeVar

from danaus import _actor
from danaus.actor._channel import Port
from danaus.actor._context import TO_ENDPOINT, context
from danaus.actor._definition import Method, argument_checker, pack_propagate
from danaus.actor._errors import refusal
from danaus.actor._escort import NeedsEscort
from danaus.actor._future import Future, completed, in_thread
from danaus.actor._members import Callee, Members, NthReply, Replies
from danaus.errors import FullError, TooBigError
from danaus.mesh import Shape, ValueMesh

if TYPE_CHECKING:
    from danaus.actor._proc_mesh import ProcMesh

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")

_only = itemgetter(0)
# Our own generator, so that `choose` neither follows nor disturbs the program's seed.
_chance = random.SystemRandom()


class Sendable(Generic[R]):
    """What `send` takes: an endpoint, or a remote function of `danaus.tensors`."""

    def _send(self, args: Any, kwargs: Any, port: Port[R] | None, selection: str) -> None:
        raise NotImplementedError


class Endpoint(Sendable[R], Generic[P, R]):
    """One method on the members of a mesh. Each adverb checks its arguments and sends at once."""

    def __init__(
        self,
        members: Members,
        shape: Shape,
        name: str,
        method: Method,
        procs: ProcMesh | None = None,
    ) -> None:
        self._members = members
        self._procs = procs
        self._shape = shape
        self._name = name
        self._method = method
        self._callee = Callee(members, name)
        self._nodes = members.nodes_of(shape)
        self._header = pickle.dumps((name, shape._layout, method.explicit_port))
        self._route = _actor.Route(self._nodes, members.mesh_id, self._header)
        self._gather: Callable[[list[R]], ValueMesh[R]] = partial(ValueMesh, shape)
        check = argument_checker(f"{members.name}.{name}", method.parameters)
        self._check = partial(check, None) if method.explicit_port else check

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._members, self._shape, self._name, self._method)

    def __repr__(self) -> str:
        return f"Endpoint({self._callee.title}, {self._shape.extent})"

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"{self._callee.title} is an endpoint: use an adverb, such as "
            f"{self._name}.call(...), {self._name}.call_one(...) or {self._name}.broadcast(...)"
        )

    def _start(self, only: int | None, args: Any, kwargs: Any) -> _actor.Call | Future[Any]:
        """Gives a failed future if a member is known to be gone, which nodes forget in time."""
        self._check(*args, **kwargs)
        if account := self._members.known_end(self._shape):
            return completed(None, self._callee.error(account))
        arguments = (args, kwargs) if args or kwargs else None
        route = self._route if only is None else self._route_to(only)
        sender = context().actor_instance._port
        try:
            return route.call(sender, arguments)
        except (FullError, TooBigError) as error:
            raise refusal(self._callee.title, error) from None
        except NeedsEscort:
            pass
        from danaus.tensors._visits import send_escorted

        return send_escorted(self, only, args, kwargs, lambda to, value: to.call(sender, value))

    def _route_to(self, position: int) -> _actor.Route:
        return _actor.Route((self._nodes[position],), self._members.mesh_id, self._header)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Calls every member. Waits for all, then raises the error of the lowest rank, if any."""
        call = self._start(None, args, kwargs)
        return call if isinstance(call, Future) else Replies(call, self._callee, self._gather)

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls the only member."""
        if len(self._nodes) != 1:
            raise ValueError(
                f"call_one needs a mesh of 1 actor, but {self._callee.title} has "
                f"{len(self._nodes)}, of shape {self._shape.extent}: use call, choose or a slice"
            )
        call = self._start(None, args, kwargs)
        return call if isinstance(call, Future) else Replies(call, self._callee, _only)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls one member, picked uniformly at random."""
        call = self._start(_chance.randrange(len(self._nodes)), args, kwargs)
        return call if isinstance(call, Future) else Replies(call, self._callee, _only)

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        """Calls every member, and gives a future for each reply, in order of arrival."""
        call = self._start(None, args, kwargs)
        if isinstance(call, Future):
            return repeat(call, len(self._nodes))
        return (NthReply(call, self._callee, index) for index in range(len(self._nodes)))

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Sends to every member, with no reply. An exception in the endpoint kills the actor."""
        self._send(args, kwargs, None, "all")

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls every member, and gives the tensors that they return as distributed tensors."""
        from danaus.tensors._visits import rref

        self._check(*args, **kwargs)
        if account := self._members.known_end(self._shape):
            raise self._callee.error(account)
        result: R = rref(self, args, kwargs)
        return result

    def _send(self, args: Any, kwargs: Any, port: Port[R] | None, selection: str) -> None:
        self._check(*args, **kwargs)
        if account := self._members.known_end(self._shape):
            raise self._callee.error(account)
        first = 0 if selection == "all" else _chance.randrange(len(self._nodes))
        route = self._route if selection == "all" else self._route_to(first)
        arguments = (args, kwargs) if args or kwargs else None
        reply_to = (port and port._address) or (0, 0)
        sender = context().actor_instance._port
        try:
            return route.send(sender, arguments, first, TO_ENDPOINT, False, reply_to)
        except (FullError, TooBigError) as error:
            raise refusal(self._callee.title, error) from None
        except NeedsEscort:
            pass
        from danaus.tensors._visits import send_escorted

        send_escorted(
            self,
            None if selection == "all" else first,
            args,
            kwargs,
            lambda to, value: to.send(sender, value, first, TO_ENDPOINT, False, reply_to),
        )


class PlainMethod:
    """A method of a mesh's actors that is not an endpoint."""

    def __init__(
        self, members: Members, shape: Shape, name: str, method: Method, procs: ProcMesh | None
    ) -> None:
        self._endpoint = partial(Endpoint[..., Any], members, shape, name, procs=procs)
        self._method = method
        self._title = f"{members.name}.{name}"

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{self._title} is not an endpoint: mark it with @endpoint, or use as_endpoint"
        )

    call = call_one = choose = stream = broadcast = rref = __call__


def as_endpoint(
    not_an_endpoint: Any, *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[..., Any]:
    """Makes `mesh.method` callable although it has no `@endpoint`."""
    if not isinstance(not_an_endpoint, PlainMethod):
        raise ValueError(f"expected a mesh's method that is not an endpoint: {not_an_endpoint!r}")
    method = not_an_endpoint._method._replace(
        explicit_port=explicit_response_port, propagate=pack_propagate(propagate)
    )
    return not_an_endpoint._endpoint(method)


def send(
    endpoint: Sendable[R],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Sends to an endpoint. Each member's reply or error goes to `port`, as its own message."""
    if not isinstance(endpoint, Sendable):
        raise TypeError(f"expected an endpoint, such as mesh.method, not {endpoint!r}")
    if not (port is None or isinstance(port, Port)):
        raise TypeError(f"port must be a Port, the first half of Channel.open(), not {port!r}")
    if selection not in ("all", "choose"):
        raise ValueError(f"selection is {selection!r}, but must be 'all' or 'choose'")
    endpoint._send(tuple(args), dict(kwargs), port, selection)


class Accumulator(Generic[P, R, A]):
    """Folds an endpoint's replies with `combine`, from `identity`, in order of arrival."""

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        replies = self._endpoint.stream(*args, **kwargs)

        def fold() -> A:
            total = self._identity
            for reply in replies:
                total = self._combine(total, reply.get())
            return total

        return in_thread(fold)
