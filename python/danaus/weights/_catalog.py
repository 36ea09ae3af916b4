"""The list of the versions that can be had, and from whom."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from danaus.actor import Actor, Future, concurrent_endpoint, endpoint, this_proc


class Release(NamedTuple):
    """One publisher's copy of one version."""

    version: int
    publisher: str
    stamp: int
    """What the copy is marked with until its memory is used again."""
    handles: bytes
    """The pickled layout and buffers. The catalog's process has no need of torch."""


class Shelf(Actor):
    def __init__(self) -> None:
        self._releases: list[Release] = []
        self._added = 0
        self._changed = asyncio.Condition()

    @endpoint
    async def add(self, release: Release, replaced: int | None) -> None:
        """Other publishers' copies go too, which clears away those of the dead."""
        kept = (r for r in self._releases if replaced is None or r.version > replaced)
        self._releases = [*kept, release]
        self._added += 1
        async with self._changed:
            self._changed.notify_all()

    @endpoint
    async def withdraw(self, publisher: str) -> None:
        self._releases = [r for r in self._releases if r.publisher != publisher]

    @concurrent_endpoint
    async def releases(self, seen: int, patience: float) -> tuple[int, list[Release]]:
        """Waits a while for more than `seen` to have been added, and gives that count too."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience), self._changed:
                await self._changed.wait_for(lambda: self._added > seen)
        return self._added, self._releases

    @endpoint
    async def versions(self) -> list[int]:
        return sorted({release.version for release in self._releases})


class Catalog:
    """Where the publishers and subscribers of one model meet. No weights pass through it.

    It is an actor in the caller's process, owned by the caller, and can travel in messages.
    """

    def __init__(self, name: str = "weights") -> None:
        self._shelf = this_proc().spawn(name, Shelf)

    def versions(self) -> Future[list[int]]:
        """Those that are on offer, oldest first. Their publishers may have died since."""
        return self._shelf.versions.call_one()

    def stop(self) -> Future[None]:
        """Loads that are waiting raise `SupervisionError`. A copy cannot stop the catalog."""
        return self._shelf.stop()
