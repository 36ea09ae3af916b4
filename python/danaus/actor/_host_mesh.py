"""A mesh of machines."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from danaus.actor._attachment import Attachment, local_attachment
from danaus.actor._context import context
from danaus.actor._future import Future, News, completed, in_thread
from danaus.actor._launcher import Launcher
from danaus.actor._proc_mesh import ProcMesh
from danaus.actor._spawn_procs import Commands, Order, spawn_procs
from danaus.mesh import Extent, MeshTrait, Point, Shape

if TYPE_CHECKING:
    from danaus.actor._worker_link import WorkerLink


class HostMesh(MeshTrait):
    """Machines that run procs."""

    stream_logs = False
    is_fake_in_process = False

    def __init__(self, attachment: Attachment, python: str | None, shape: Shape) -> None:
        self._attachment = attachment
        self._python = python
        self._shape = shape
        self._owns = False

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._attachment, self._python, shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMesh, (self._attachment, self._python, self._shape)

    def _addresses(self) -> list[str | None]:
        return [self._attachment.address(rank) for rank in self._shape._ranks]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, HostMesh)
            and self.extent == other.extent
            and self._addresses() == other._addresses()
        )

    def __hash__(self) -> int:
        return hash(self.extent)

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"

    def _one(self, position: int) -> HostMesh:
        return self.slice(**Point(position, self.extent))

    def _launcher(self, position: int) -> Launcher:
        return self._attachment.launcher(self._shape._ranks[position])

    def _links(self) -> list[WorkerLink]:
        return [link for rank in self._shape._ranks if (link := self._attachment.link(rank))]

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], Any] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: Commands | None = None,
        *,
        preload: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> ProcMesh:
        """Starts processes, owned by the caller, without waiting for them.

        The shape is the hosts' dimensions, then those of `per_host`. `bootstrap` runs in each proc
        before any actor. `proc_bind` has an entry for each proc of a host, with the keys of
        `numactl` or "cpus". `preload` names modules to import once, in the template that the procs
        are forked from. `env` adds to their environment. With `log_dir`, each proc's output is
        appended to `NAME.RANK.log` there.
        """
        attachment = self._attachment
        if attachment.ended:
            raise RuntimeError(f"cannot spawn procs: {self} has been stopped or shut down")
        order = Order(
            name or "procs",
            per_host or {},
            bootstrap,
            proc_bind,
            bootstrap_command,
            preload,
            env or {},
            log_dir,
        )
        procs = spawn_procs(self, order)
        if any(attachment.addresses):
            live = [each for each in attachment.spawned if each._members.stop_reason is None]
            attachment.spawned = [*live, procs]
        return procs

    def with_python_executable(self, python_executable: str | os.PathLike[str]) -> HostMesh:
        """The same hosts, whose procs, and the procs that those spawn, use that interpreter."""
        return HostMesh(self._attachment, os.fspath(python_executable), self._shape)

    @property
    def initialized(self) -> Future[bool]:
        """Resolves to True once every host has been reached."""
        if not any(self._attachment.addresses):
            return completed(True)
        return in_thread(lambda: all(link.connected.get() for link in self._links()))

    @property
    def lost(self) -> Future[str]:
        """Resolves to the cause once a host is gone, has been silent too long, or was never found.

        Its procs have failed by then, or are about to. To use it again, attach anew.
        """
        return self._first("lost")

    @property
    def preempted(self) -> Future[str]:
        """Resolves to a description once a host has been given notice. Its procs still run."""
        return self._first("preempted")

    def _first(self, kind: Literal["lost", "preempted"]) -> News:
        attachment = self._attachment
        key = (kind, *self._shape._ranks)
        if key in attachment.news:
            return attachment.news[key]
        news = attachment.news.setdefault(key, News(attachment))

        def follow(rank: int) -> None:
            try:
                if link := attachment.link(rank):
                    news.follow(getattr(link, kind))
            except Exception as error:
                if kind == "lost":
                    news.tell(f"host {rank} of {self} has no address: {error}")

        for rank in self._shape._ranks:
            if isinstance(attachment.addresses[rank], Future):
                in_thread(partial(follow, rank))
            else:
                follow(rank)
        return news

    @property
    def agent_pid(self) -> int:
        """The process that is the parent of this machine's procs, or 0 before the first spawn."""
        return context().actor_instance._port.node.agent_pid()

    def stop(self) -> Future[None]:
        """Ends the procs that were spawned through this mesh. The workers stay up."""
        return self._end(shut_down=False)

    def shutdown(self) -> Future[None]:
        """Ends the procs, and makes the workers exit."""
        return self._end(shut_down=True)

    def _end(self, shut_down: bool) -> Future[None]:
        attachment = self._attachment
        if not self._owns:
            raise RuntimeError(
                f"cannot stop or shut down {self}: a slice, a copy and this_host() own no hosts"
            )
        if attachment.ended:
            raise RuntimeError(f"{self} has already been stopped or shut down")
        attachment.ended = True
        stops = [procs.stop("its hosts were stopped") for procs in attachment.spawned]
        # They refer to it, and that cycle would keep its links open until a full collection.
        attachment.spawned = []

        def finish() -> None:
            errors = [error for stop in stops if (error := stop.exception())]
            if shut_down and attachment.workers:
                attachment.workers.stop().get()
            elif shut_down:
                links = self._links()
                for link in links:
                    link.shut_down()
                for link in links:
                    link.lost.get()
            if errors:
                raise errors[0]

        return in_thread(finish)

    async def __aenter__(self) -> Self:
        if self._attachment.ended:
            raise RuntimeError(f"{self} has already been stopped or shut down")
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._attachment.ended:
            await self.shutdown()

    async def sync_workspace(
        self, workspace: object, conda: bool = False, auto_reload: bool = False
    ) -> NoReturn:
        raise NotImplementedError(
            "Danaus does not offer sync_workspace: put the code on a file system that the hosts "
            "share, or in their image"
        )


def local_host() -> HostMesh:
    return HostMesh(local_attachment(), None, Shape.from_extent(Extent((), ())))
