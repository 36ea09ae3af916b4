"""The actor that keeps one replica alive."""

import asyncio
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from danaus.actor import Actor, MeshFailure, Port, concurrent_endpoint, endpoint
from danaus.replicas.berth import Berth, local_berth
from danaus.replicas.incarnation import Incarnation
from danaus.replicas.job import Event, Failure, Job
from danaus.replicas.seat import Seat

# The pause after each failure in a row. After the last one, the replica is given up.
BACK_OFF = (0.0, 0.1, 0.2, 0.4, 0.8)
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


class Supervisor(Actor):
    """Restarts its replica's procs, and tells the orchestrator through `events`.

    It stays on the controller's host, so it outlives the hosts that it starts them on.
    """

    def __init__(self, job: Job, seat: Seat, events: Port[Event]) -> None:
        self._job, self._seat, self._events = job, seat, events
        self._number = seat.incarnation
        self._life: Incarnation | None = None
        self._failures_in_a_row = 0
        self._wanted = asyncio.Event()
        self._wanted.set()
        self._berths: Sequence[Berth] | None = None
        self._woken = asyncio.Event()

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._life:
            self._life.notice(failure)
        return True

    @concurrent_endpoint
    async def serve(self) -> None:
        """Returns when the replica is given up, or its script has ended."""
        self._failures_in_a_row = 0
        while self._failures_in_a_row < len(BACK_OFF):
            berths = await self._next_berths()
            self._number += 1
            seat = replace(self._seat, incarnation=self._number)
            self._life = life = Incarnation(self._job, seat, berths, self._events)
            failure = await self._live(life)
            if failure:
                await life.wait_for_ranks()
            life.kill()
            if failure is None:
                return
            if not self._wanted.is_set():
                continue
            if life.dismissed:
                self._tell("vacated")
                continue
            rank = failure.rank
            self._tell("failed", failure=failure, pid=life.pids[rank], host=life.hosts[rank])
            self._failures_in_a_row += 1
            await asyncio.sleep(BACK_OFF[self._failures_in_a_row - 1])
        self._tell("exhausted")

    @endpoint
    async def place(self, berths: Sequence[Berth], moved: bool) -> None:
        """The answer to `unplaced`."""
        self._berths = berths
        self._woken.set()
        if moved:
            self._failures_in_a_row = 0

    @endpoint
    async def dismiss(self, incarnation: int, at_once: bool) -> None:
        if life := self._living(incarnation):
            life.dismiss(at_once)

    @endpoint
    async def ask_to_save(self, incarnation: int) -> None:
        if life := self._living(incarnation):
            life.ask_to_save()

    @endpoint
    async def credit(self) -> None:
        """The replica has contributed to a commit."""
        self._failures_in_a_row = 0

    @endpoint
    async def evict(self, incarnation: int, cause: str) -> None:
        if life := self._living(incarnation):
            life.send_signal(signal.SIGCONT)
            life.condemn(Failure(cause))

    @endpoint
    async def inject(self, incarnation: int, kind: str, rank: int) -> None:
        if life := self._living(incarnation):
            if kind in _SIGNALS:
                life.send_signal(_SIGNALS[kind], rank)
            else:
                life.arm(kind, rank)

    @endpoint
    async def rest(self, with_signal: signal.Signals) -> None:
        """Signals the procs, and starts no others until `resume`."""
        self._wanted.clear()
        self._woken.set()
        if self._life:
            self._life.pass_on(with_signal)

    @endpoint
    async def resume(self) -> None:
        self._wanted.set()

    @concurrent_endpoint
    async def invoke(self, incarnation: int, method: str) -> Any:
        if life := self._living(incarnation):
            return await life.invoke(method)
        return Failure("it has been restarted")

    async def _next_berths(self) -> Sequence[Berth]:
        """Waits until the replica is wanted, and has hosts that answer."""
        while True:
            if not self._wanted.is_set():
                self._tell("resting")
                await self._wanted.wait()
            if self._job.where.is_local:
                return [local_berth(self._job, self._seat.replica)]
            self._berths = None
            self._woken.clear()
            self._tell("unplaced")
            await self._woken.wait()
            if self._berths and self._wanted.is_set():
                return self._berths

    async def _live(self, life: Incarnation) -> Failure | None:
        running = asyncio.create_task(life.run())
        await life.started()
        self._tell("started", pids=life.pids, hosts=life.hosts)
        if not self._wanted.is_set():
            life.send_signal(signal.SIGKILL)
        result = await running
        if isinstance(result, Failure):
            return result
        if self._job.steps is None:
            # An orderly exit, so that the script's files are flushed and its handlers run.
            await life.stop()
        if life.warned:
            # A script that saves and exits at SIGTERM has not finished.
            life.dismissed = True
            return Failure("its host is leaving")
        self._tell("finished", result=result)
        return None if self._job.steps is None else await life.failure()

    def _living(self, incarnation: int) -> Incarnation | None:
        return self._life if incarnation == self._number else None

    def _tell(self, news: str, **fields: object) -> None:
        about = {"replica": self._seat.replica, "incarnation": self._number}
        self._events.send({"t": time.time(), "news": news, **about, **fields})
