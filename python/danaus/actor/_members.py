"""Who the members of a mesh of procs or actors are, and the futures of calls to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from danaus import _actor
from danaus.actor._errors import Account, SupervisionError, encode
from danaus.actor._future import ChoosePort, Future
from danaus.mesh import Extent, Point, Shape

R = TypeVar("R")

# How the runtime ends the cause of an actor that it has abandoned.
_ABANDONED = b"(the stop timed out, so its queue and its clean-up were dropped)"


def link(kind: str, name: str, point: Point) -> str:
    """One link of an ownership chain."""
    return f"<{kind} {name}{point if len(point) else ''}>"


class Members:
    """What every view of one mesh shares. `kind` is the actors' class, or "procs"."""

    def __init__(
        self, mesh_id: int, kind: str, name: str, nodes: tuple[int, ...], extent: Extent, owner: str
    ) -> None:
        self.mesh_id = mesh_id
        self.kind = kind
        self.name = name
        self.nodes = nodes
        self.extent = extent
        self.owner = owner
        # These are known only in the owner's process.
        self.ended: dict[int, Account] = {}
        self.stop_reason: str | None = None
        self.supervised = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Members, (self.mesh_id, self.kind, self.name, self.nodes, self.extent, self.owner)

    def nodes_of(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.nodes[rank] for rank in shape._ranks)

    def chain(self, rank: int) -> str:
        return f"{self.owner}.{link(self.kind, self.name, Point(rank, self.extent))}"

    def known_end(self, shape: Shape) -> Account | None:
        """The account of a member of `shape` that is known to be gone."""
        if self.ended:
            for rank in shape._ranks:
                if rank in self.ended:
                    return self.ended[rank]
        if self.stop_reason is None:
            return None
        cause = (_actor.STOPPED, encode(self.stop_reason), b"")
        return Account.of_cause(self.chain(shape._ranks[0]), cause)

    def abandoned(self, node: _actor.Node) -> Account | None:
        """The account of a member whose stop timed out.

        One that was still in `__init__` does not count: it had nothing to clean up.
        """
        port = _actor.ROOT_PORT if self.kind == "procs" else self.mesh_id
        for rank, member in enumerate(self.nodes):
            fate = node.fate(member, port)
            if fate and _ABANDONED in fate[1] and not fate[1].endswith(b" in __init__"):
                return Account.of_cause(self.chain(rank), fate)
        return None


class Callee:
    """What a call was made to, for its error messages."""

    __slots__ = ("members", "title")

    def __init__(self, members: Members, method: str) -> None:
        self.members = members
        self.title = f"{members.name}.{method}()"

    def error(self, account: Account) -> SupervisionError:
        return SupervisionError(f"{self.title} failed: {account.report}", self.title)

    def error_of(self, call: _actor.Call) -> SupervisionError:
        failure = call.failure()
        if failure is None:
            return SupervisionError(f"{self.title} failed: this client was stopped", self.title)
        node, cause = failure
        return self.error(
            Account.of_cause(self.members.chain(self.members.nodes.index(node)), cause)
        )


class Replies(Future[R]):
    """All the replies to a call, as `combine` makes them into one result."""

    __slots__ = ("_callee", "_combine", "_is_ready")

    def __init__(
        self, call: _actor.Call, callee: Callee, combine: Callable[[list[Any]], R]
    ) -> None:
        self._outcome = None
        self._source = call
        self._is_ready = call.wait  # type: ignore[method-assign,assignment]
        self._callee = callee
        self._combine = combine

    def _read(self) -> R:
        values = self._source.values()
        if values is None:
            raise self._callee.error_of(self._source)
        return self._combine(values)

    def _describe(self) -> str:
        return self._callee.title


class NthReply(Future[R]):
    """The reply that is the `index`th to arrive."""

    __slots__ = ("_callee", "_index")

    def __init__(self, call: _actor.Call, callee: Callee, index: int) -> None:
        self._outcome = None
        self._source = call
        self._callee = callee
        self._index = index

    def _is_ready(self, timeout: float) -> bool:
        return bool(self._source.wait(timeout, self._index + 1))

    def _watch(self, choose_port: ChoosePort) -> None:
        # The call has one notice for all its futures, so it is for whichever reply comes next.
        call: _actor.Call = self._source
        call.wait(0, 0)
        call.notify(choose_port(call), id(call), min(call.arrived, self._index) + 1)

    def _read(self) -> R:
        reply = self._source.reply(self._index)
        if reply is None:
            raise self._callee.error_of(self._source)
        value: R = value_of(reply)
        return value

    def _describe(self) -> str:
        return self._callee.title


def value_of(reply: _actor.Message) -> Any:
    value = reply.load(0)
    if reply.tag & _actor.REPLY_ERROR:
        raise value
    return value


def stopping(
    call: _actor.Call, members: Members, timed_out: Callable[[], Account | None]
) -> Future[None]:
    """Resolves when the members have ended, with an error if that took force."""
    callee = Callee(members, "stop")

    def check(_ends: list[Any]) -> None:
        if account := timed_out():
            raise callee.error(
                account.followed_by("See stop_actor_timeout and process_exit_timeout.")
            )

    return Replies(call, callee, check)


def nothing(_values: list[Any]) -> None:
    """Combines replies that carry no value."""
