"""One incarnation's connections: to the Lighthouse, to its peers and among its own ranks."""

from array import array
from contextlib import suppress
from typing import NamedTuple

from danaus import _collective, _quorum
from danaus.errors import AbortedError, PeerError
from danaus.ft._records import EvictedError


class Card(NamedTuple):
    """The addresses that a rank gives the Lighthouse to pass on."""

    group: str
    outlet: str
    siblings: str

    def encode(self) -> bytes:
        return "\n".join(self).encode()

    @staticmethod
    def decode(data: bytes) -> "Card":
        return Card(*data.decode().split("\n"))


class Siblings:
    """A replica's own ranks, which must heal and replay in step with each other (Q4)."""

    def __init__(self, ranks: int) -> None:
        self._group = _collective.Group() if ranks > 1 else None

    @property
    def address(self) -> str:
        return self._group.address if self._group else ""

    def meet(self, link: _quorum.Member) -> None:
        if self._group:
            self._group.configure(1, [Card.decode(data).siblings for data in link.siblings])

    def highest(self, *values: int) -> tuple[int, ...]:
        if not self._group:
            return values
        agreed = array("q", values)
        try:
            self._group.allreduce(agreed, agreed, op="max", inline=True).wait()
        except (AbortedError, PeerError) as error:
            raise EvictedError(f"another rank of this replica has ended: {error}") from None
        return tuple(agreed)

    def all(self, fact: bool) -> bool:
        if fact:
            return not self.highest(False)[0]
        # The answer is known, even if a rank that had it first has left.
        with suppress(EvictedError):
            self.highest(True)
        return False

    def close(self) -> None:
        if self._group:
            self._group.close()


def holders(plan: _quorum.Plan, rank: int) -> list[_quorum.Peer]:
    """The donors, best first for local state. Each rank starts elsewhere, to spread the load."""
    found = [peer for peer in plan.members if peer.holder]
    turn = rank % len(found) if found else 0
    return sorted(found[turn:] + found[:turn], key=lambda peer: not peer.contributing)
