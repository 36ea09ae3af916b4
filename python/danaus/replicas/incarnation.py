"""One life of a replica: its procs, and the search for the first cause of its end."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from danaus.actor import MeshFailure, Port, SupervisionError, this_host
from danaus.replicas.job import Event, Failure, Job
from danaus.replicas.seat import Seat
from danaus.replicas.worker import Attendant, Raised, Worker

# How long to look for a better cause than an exception. Only a frozen rank uses it up.
_INQUEST_SECONDS = 10.0


class Incarnation:
    def __init__(self, job: Job, seat: Seat, events: Port[Event]) -> None:
        self.seat = seat
        self.name = f"replica-{seat.replica}.{seat.incarnation}"
        self.pids: list[int] = []
        self._verdict: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self._procs = this_host().spawn_procs(
            {"ranks": job.procs},
            name=f"{self.name}.procs",
            preload=(Worker.__module__, *job.preload),
            env=dict(job.env),
            log_dir=job.out / "logs",
        )
        self._workers = self._procs.spawn(f"{self.name}.worker", Worker, job.work, events)
        self._attendants = self._procs.spawn(f"{self.name}.attendant", Attendant)

    async def started(self) -> None:
        self.pids = await self._procs.pids

    async def run(self) -> Any:
        """Gives rank 0's result once all ranks have one, or else the first Failure."""

        async def work() -> Any:
            port = await self._workers.slice(ranks=0).open_store_port.call_one()
            return await self._on_every_rank("run", replace(self.seat, store_port=port))

        result = await self._unless_condemned(work())
        return result.failure if isinstance(result, Raised) else result

    async def invoke(self, method: str) -> Any:
        """Gives rank 0's result, or Raised, or the Failure that has ended the incarnation."""
        return await self._unless_condemned(self._on_every_rank("invoke", method))

    async def failure(self) -> Failure:
        return await asyncio.shield(self._verdict)

    def condemn(self, failure: Failure) -> None:
        if not self._verdict.done():
            self._verdict.set_result(failure)

    def notice(self, failure: MeshFailure) -> None:
        if f"{self.name}." in failure.mesh_name:
            rank = min(failure.crashed_ranks, default=0)
            trace = failure.traceback or failure.stderr_tail or None
            self.condemn(Failure(failure.cause, rank, trace))

    def arm(self, kind: str, rank: int) -> None:
        with contextlib.suppress(SupervisionError):
            self._attendants.slice(ranks=rank).arm.call_one(kind)

    def send_signal(self, number: signal.Signals, rank: int | None = None) -> None:
        for pid in self.pids if rank is None else self.pids[rank : rank + 1]:
            # A proc that could not be started has pid 0, which would mean our own group.
            if pid > 0 and not self._verdict.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    async def stop(self) -> None:
        await self._procs.stop()

    def kill(self) -> None:
        self.condemn(Failure("ended by its supervisor"))
        self._procs.kill()

    async def _unless_condemned(self, work: Coroutine[Any, Any, Any]) -> Any:
        working = asyncio.create_task(work)
        await asyncio.wait([working, self._verdict], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            working.cancel()
        elif not isinstance(working.exception(), SupervisionError) and not self._verdict.done():
            return working.result()
        return await self.failure()

    async def _on_every_rank(self, endpoint: str, argument: object) -> Any:
        ranks = (self._workers.slice(ranks=rank) for rank in range(self.seat.ranks))
        calls = [getattr(rank, endpoint).call_one(argument).as_asyncio() for rank in ranks]
        try:
            for call in asyncio.as_completed(calls):
                if isinstance(result := await call, Raised):
                    return await self._inquest(result)
            return calls[0].result()
        finally:
            for call in calls:
                if not call.cancel():
                    call.exception()  # Or asyncio would log it as overlooked.

    async def _inquest(self, first: Raised) -> Raised:
        """A death makes other ranks raise, and their news may well arrive first.

        So every rank is asked: one that is dead cannot answer, and its death is the cause.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_INQUEST_SECONDS):
                while True:
                    answers = (await self._attendants.raised.call()).values()
                    primary = [raised for raised in answers if raised and not raised.secondary]
                    if primary:
                        return min(primary, key=lambda raised: raised.at)
                    await asyncio.sleep(0.01)
        return first
