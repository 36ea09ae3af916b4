"""Moving state between replicas, as parcels: lists of byte strings under rising keys.

No call holds the GIL while it copies or waits. Buffers are contiguous.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

_Buffer: TypeAlias = Any

@final
class Outlet:
    """A donor's end, which never waits for a reader. Safe from any thread."""

    @property
    def address(self) -> str: ...
    @property
    def lowest_pin(self) -> int | None:
        """The lowest key that any reader still needs."""

    def publish(self, key: int, parts: Sequence[_Buffer]) -> None:
        """Copies the parts into a parcel."""

    def advance(self, key: int) -> None:
        """Refuses the keys below `key` that are not published, and frees those not pinned."""

    def withdraw(self, key: int) -> None:
        """Advances, and also refuses the parcels below `key` that have yet to be freed."""

    def wanted(self, key: int) -> bool:
        """Whether a reader waits for `key`."""

    def drop_readers(self, key: int) -> None:
        """Disconnects the readers that still need `key`."""

    def await_request(self) -> bool:
        """Waits for a request that is new since the last call. False once this is closed."""

    def close(self) -> None: ...

@final
class Source:
    """A joiner's connection to one outlet, for one thread. PeerError means that it is gone."""

    def __init__(self, address: str, silence: float | None = 15.0) -> None:
        """Does not wait. An outlet on another host counts as gone after `silence` seconds."""

    @property
    def transport(self) -> str:
        """What the latest read went over: `shm`, `tcp` or `ibverbs`."""

    def reach(self, timeout: float) -> bool:
        """Waits until the outlet has answered, as it has at once on one host. False on timeout."""

    def pin(self, key: int) -> None:
        """Lets go of the keys below `key`, and has the donor keep all the others."""

    def request(self, key: int) -> None:
        """Asks for a parcel ahead of `fetch`, without waiting."""

    def close(self) -> None: ...

def fetch(
    sources: Sequence[Source],
    key: int,
    allocate: Callable[[tuple[int, ...]], Sequence[_Buffer]],
    check: Callable[[bool], object],
    rate: float = 0.0,
) -> tuple[int, ...]:
    """Reads a parcel from all the sources that agree with most, and gives the bytes from each.

    `allocate` turns the parts' sizes into buffers to fill. `check` is called a hundred times a
    second, and told whether the transfer has started; it may raise to give up. `rate` is a limit in
    bytes a second. Raises KeyError if the donors are past `key`, PeerError if they are gone.
    """

def checksum(parts: Sequence[_Buffer]) -> int:
    """64 bits that change with any accident to the parts."""
