"""Meshes whose failed parts are restarted by a policy, while the other parts go on.

One actor in the caller's process tends all the parts. Each life of a part has a keeper of its own,
which owns all that the life spawns: so a failure is never charged to the wrong life, and nothing
that a life has spawned outlasts it.
"""

import asyncio
import inspect
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from danaus import _settings
from danaus.actor import (
    Actor,
    ActorMesh,
    Future,
    MeshFailure,
    SupervisionError,
    concurrent_endpoint,
    context,
    endpoint,
    this_proc,
)
from danaus.actor._errors import Account
from danaus.actor._future import in_thread

__all__ = ["Death", "Life", "RestartPolicy", "SupervisedMesh", "supervise"]

A = TypeVar("A", bound=Actor)
R = TypeVar("R")

_log = logging.getLogger("danaus.supervisor")
_DEATHS_KEPT = 1024
# Any pause has long reached its limit by then, and a float would overflow some way beyond.
_MOST_DOUBLINGS = 64


@dataclass(frozen=True, kw_only=True)
class RestartPolicy:
    """When a failed part is started again. Times are in seconds."""

    max_restarts: int | None = 5
    """A part that fails more often than this `within` the window is given up. None: never."""
    within: float = 600.0
    backoff: float = 0.1
    """The pause after the second failure in the window. It doubles with each further one."""
    max_backoff: float = 30.0
    min_parts: int | None = None
    """With fewer parts left, the whole mesh fails, and its owner is told. None: all of them."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        if self.max_backoff == math.inf:
            raise ValueError("max_backoff must be finite")

    def pause(self, failures: int) -> float | None:
        """How long to wait after that many failures in the window, or None to give up."""
        if self.max_restarts is not None and failures > self.max_restarts:
            return None
        if failures <= 1:
            return 0.0
        return min(self.backoff * 2.0 ** min(failures - 2, _MOST_DOUBLINGS), self.max_backoff)


@dataclass(frozen=True)
class Life:
    """One start of one part."""

    part: int
    incarnation: int
    """From 1."""


@dataclass(frozen=True)
class Death:
    life: Life
    failure: MeshFailure
    given_up: bool


class _Keeper(Actor):
    def __init__(self, life: Life) -> None:
        self._life = life
        self._actors: ActorMesh[Any] | None = None
        self._failure: asyncio.Future[MeshFailure] = asyncio.get_running_loop().create_future()

    def __supervise__(self, failure: MeshFailure) -> bool:
        if not self._failure.done():
            self._failure.set_result(failure)
        return True

    @concurrent_endpoint
    async def begin(self, start: Callable[[Life], object]) -> ActorMesh[Any] | None:
        try:
            actors = start(self._life)
            if inspect.isawaitable(actors):
                actors = await actors
            if not isinstance(actors, ActorMesh):
                raise TypeError(f"it must return the actors that it has spawned, not {actors!r}")
            self._actors = actors
        except Exception as error:
            self._blame(Account.of_exception(context().actor_instance, "start", error))
        return self._actors

    @endpoint
    async def condemn(self, cause: str, delay: float) -> None:
        account = Account.of_event(context().actor_instance, cause)
        asyncio.get_running_loop().call_later(delay, self._blame, account)

    @concurrent_endpoint
    async def end(self) -> MeshFailure:
        """Waits for the first failure. Other ranks may wait for the dead one, so all are killed."""
        failure = await self._failure
        procs = self._actors._procs if self._actors else None
        if procs and procs._launch:
            with suppress(SupervisionError):
                await procs.kill()
        return failure

    def _blame(self, account: Account) -> None:
        name = self._actors._members.name if self._actors else context().actor_instance.name
        self.__supervise__(MeshFailure(name, [], account))


class _Serving(NamedTuple):
    life: Life
    actors: Any
    keeper: _Keeper


class _Supervisor(Actor):
    def __init__(self, start: Callable[[Life], object], parts: int, policy: RestartPolicy) -> None:
        self._start, self._parts, self._policy = start, parts, policy
        self._name = context().actor_instance.name
        # Those that were chosen longest ago come first.
        self._serving: dict[int, _Serving] = {}
        self._given_up: dict[int, MeshFailure] = {}
        self._deaths: list[Death] = []
        self._changed = asyncio.Condition()

    def __supervise__(self, failure: MeshFailure) -> bool:
        """A keeper's failure reaches `_live`, which always has a call to it under way."""
        return True

    @concurrent_endpoint
    async def serve(self) -> None:
        await asyncio.gather(*map(self._tend, range(self._parts)))

    @concurrent_endpoint
    async def find(self, part: int | None) -> _Serving | MeshFailure:
        """Waits for that part, or any. The failure is why it was given up."""
        async with self._changed:
            while True:
                if found := next((s for p, s in self._serving.items() if part in (None, p)), None):
                    self._serving[found.life.part] = self._serving.pop(found.life.part)
                    return found
                if part is not None and part in self._given_up:
                    return self._given_up[part]
                if len(self._given_up) == self._parts:
                    return self._given_up[0]
                await self._changed.wait()

    @endpoint
    async def condemn(self, life: Life, cause: str, delay: float) -> None:
        serving = self._serving.get(life.part)
        if serving and serving.life == life:
            del self._serving[life.part]
            with suppress(SupervisionError):
                serving.keeper.condemn.call_one(cause, delay)

    @endpoint
    async def deaths(self) -> list[Death]:
        return self._deaths

    async def _tend(self, part: int) -> None:
        recent: list[float] = []
        for incarnation in itertools.count(1):
            life = Life(part, incarnation)
            failure, now = await self._live(life), time.monotonic()
            recent = [*(then for then in recent if now - then < self._policy.within), now]
            pause = self._policy.pause(len(recent))
            self._deaths = [*self._deaths, Death(life, failure, pause is None)][-_DEATHS_KEPT:]
            if pause is None:
                await self._give_up(part, failure, len(recent))
                return
            _log.warning("restarting part %d of %s: %s", part, self._name, failure.cause)
            await asyncio.sleep(pause)

    async def _live(self, life: Life) -> MeshFailure:
        keeper = this_proc().spawn(f"{self._name}[{life.part}].{life.incarnation}", _Keeper, life)
        try:
            if actors := await keeper.begin.call_one(self._start):
                async with self._changed:
                    self._serving[life.part] = _Serving(life, actors, keeper)
                    self._changed.notify_all()
            failure = await keeper.end.call_one()
        except SupervisionError as error:
            failure = MeshFailure(self._name, [], Account.of_exception(self._name, "start", error))
        self._serving.pop(life.part, None)
        with suppress(SupervisionError):
            await keeper.stop()
        return failure

    async def _give_up(self, part: int, failure: MeshFailure, failures: int) -> None:
        verdict = f"Part {part} of {self._name} was given up after {failures} failure(s)."
        account = failure._account.followed_by(verdict)
        needed = self._parts if self._policy.min_parts is None else self._policy.min_parts
        if self._parts - len(self._given_up) - 1 < needed:
            context().actor_instance._fail(account)
            return
        _log.warning("giving up part %d of %s: %s", part, self._name, failure.cause)
        async with self._changed:
            self._given_up[part] = MeshFailure(failure.mesh_name, failure.crashed_ranks, account)
            self._changed.notify_all()


class SupervisedMesh(Generic[A]):
    """What `supervise` returns. It can travel in messages, and stays valid through restarts."""

    def __init__(self, supervisor: _Supervisor, parts: int) -> None:
        self._supervisor, self._parts = supervisor, parts

    def __len__(self) -> int:
        return self._parts

    def call(
        self,
        work: Callable[[A], Future[R]],
        part: int | None = None,
        *,
        timeout: float | None = None,
    ) -> Future[R]:
        """Gives `work` a part's actors, and again after a restart if they fail before they reply.

            mesh.call(lambda actors: actors.generate.call_one(prompt))

        So the work may be done more than once. With no `part`, the live parts take turns. A part
        that has not replied in `timeout` seconds has failed. An `ActorError` is not retried.
        """
        self._check(part)
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be finite and above 0, not {timeout}")
        return in_thread(lambda: self._persist(work, part, timeout))

    def part(self, part: int) -> Future[A]:
        """The actors of the part's present life, or of its next if it is known to be down."""
        self._check(part)
        return in_thread(lambda: self._find(part).actors)

    def restart(self, part: int, reason: str = "its owner asked for a restart") -> Future[None]:
        """Ends the part's present life, which counts as a failure. Later calls reach the next."""
        self._check(part)
        condemn = self._supervisor.condemn
        return in_thread(lambda: condemn.call_one(self._find(part).life, reason, 0).get())

    def deaths(self) -> Future[list[Death]]:
        """The last 1,024, oldest first."""
        return self._supervisor.deaths.call_one()

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stops every part in good order. A copy cannot."""
        return self._supervisor.stop(reason)

    def _check(self, part: int | None) -> None:
        if part is not None and part not in range(self._parts):
            raise IndexError(f"there is no part {part!r} among {self._parts}")

    def _find(self, part: int | None) -> _Serving:
        found = self._supervisor.find.call_one(part).get()
        if isinstance(found, MeshFailure):
            raise SupervisionError(found.report())
        return found

    def _persist(
        self, work: Callable[[A], Future[R]], part: int | None, timeout: float | None
    ) -> R:
        while True:
            life, actors, _ = self._find(part)
            try:
                reply = work(actors)
                if not isinstance(reply, Future):
                    raise TypeError(f"work must return the Future of a call, not {reply!r}")
                if _arrives(reply, timeout):
                    return reply.get()
                cause, delay = f"a call had no reply within {timeout:g} s", 0.0
            except SupervisionError as error:
                if not (error.endpoint or "").startswith(f"{actors._members.name}."):
                    raise
                cause, delay = str(error).partition("\n")[0], _notice_seconds()
            self._supervisor.condemn.call_one(life, cause, delay).get()


def _notice_seconds() -> float:
    """An owner gets a better account than a caller does, but only once the actor has cleaned up."""
    return _settings.seconds("stop_actor_timeout") + _settings.seconds("cleanup_timeout")


def _arrives(reply: Future[Any], timeout: float | None) -> bool:
    try:
        reply.exception(timeout)
    except TimeoutError:
        return False
    return True


def supervise(
    name: str,
    start: Callable[[Life], A | Awaitable[A]],
    parts: int = 1,
    policy: RestartPolicy | None = None,
) -> SupervisedMesh[A]:
    """Starts a mesh of `parts` that fail and restart apart. The caller owns it.

        def start(life):
            return this_host().spawn_procs({"gpus": 2}).spawn("generator", Generator)

        generators = supervise("generators", start, parts=4)

    `start` spawns one life of one part, and returns its actors. It runs in this process, on an
    event loop, and may be `async`. A part fails if `start` raises or anything that it has spawned
    fails. The actors' procs are then killed, if `start` spawned them, and the rest is stopped.
    """
    policy = policy or RestartPolicy()
    if not callable(start):
        raise TypeError(f"supervise takes a name and then a function, not {start!r}")
    if parts < 1:
        raise ValueError(f"parts must be at least 1, not {parts}")
    if (policy.min_parts or 0) > parts:
        raise ValueError(f"min_parts is {policy.min_parts}, but there are only {parts}")
    supervisor = this_proc().spawn(name, _Supervisor, start, parts, policy)
    supervisor.serve.broadcast()
    return SupervisedMesh(supervisor, parts)
