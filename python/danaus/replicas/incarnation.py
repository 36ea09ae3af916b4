"""One life of a replica: its procs, and the search for the first cause of its end."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from danaus.actor import MeshFailure, Port, SupervisionError
from danaus.replicas.berth import Berth, spawn_trainers
from danaus.replicas.job import Event, Failure, Job
from danaus.replicas.seat import Seat
from danaus.replicas.worker import Attendant, Raised, Worker

# How long to look for a better cause than an exception. Only a frozen rank uses it up.
_INQUEST_SECONDS = 10.0
_CLEAN_EXIT = "exited with status 0"


class Incarnation:
    def __init__(self, job: Job, seat: Seat, berths: Sequence[Berth], events: Port[Event]) -> None:
        self.seat = seat
        self.hosts = [berth.host for berth in berths for _ in range(job.procs)]
        """By rank."""
        self.dismissed = False
        """It was told to leave its host, so its end is no failure."""
        self.warned = False
        """Its script got SIGTERM to make it save, so a clean exit does not mean that it is done."""
        self._berths = berths
        self.name = f"replica-{seat.replica}.{seat.incarnation}"
        self.pids: list[int] = []
        self._is_script = job.steps is None
        self._exited = [asyncio.Event() for _ in range(job.ranks)]
        self._signalled = False
        self._verdict: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self._procs = spawn_trainers(job, berths, f"{self.name}.procs", job.procs)
        workers = self._procs.spawn(f"{self.name}.worker", Worker, job.work, events)
        attendants = self._procs.spawn(f"{self.name}.attendant", Attendant)
        self._workers, self._attendants = _in_a_row(workers), _in_a_row(attendants)

    async def started(self) -> None:
        self.pids = await self._procs.pids

    async def run(self) -> Any:
        """Gives rank 0's result once all ranks have one, or else the first Failure."""

        async def work() -> Any:
            host, port = await self._workers.slice(ranks=0).open_store.call_one(self.seat)
            self.seat = replace(self.seat, store_host=host, store_port=port)
            return await self._on_every_rank("run", self._seat_of)

        result = await self._unless_condemned(work())
        return result.failure if isinstance(result, Raised) else result

    async def invoke(self, method: str) -> Any:
        """Gives rank 0's result, or Raised, or the Failure that has ended the incarnation."""
        return await self._unless_condemned(self._on_every_rank("invoke", lambda _: method))

    async def failure(self) -> Failure:
        return await asyncio.shield(self._verdict)

    def condemn(self, failure: Failure) -> None:
        if not self._verdict.done():
            self._verdict.set_result(failure)

    def notice(self, failure: MeshFailure) -> None:
        if f"{self.name}." not in failure.mesh_name:
            return
        if self._is_script and failure.cause == _CLEAN_EXIT:
            for rank in failure.crashed_ranks:
                self._exited[rank].set()
        else:
            rank = min(failure.crashed_ranks, default=0)
            trace = failure.traceback or failure.stderr_tail or None
            self.condemn(Failure(failure.cause, rank, trace))

    def arm(self, kind: str, rank: int) -> None:
        with contextlib.suppress(SupervisionError):
            self._attendants.slice(ranks=rank).arm.call_one(kind)

    def send_signal(self, number: signal.Signals, rank: int | None = None) -> None:
        for each, pid in enumerate(self.pids):
            # A proc that could not be started has pid 0, which would mean our own group.
            if rank in (None, each) and pid > 0 and not self._verdict.done():
                self._berth_of(each).send_signal(pid, number)

    def dismiss(self, at_once: bool) -> None:
        self.dismissed = True
        if at_once:
            self.condemn(Failure("its host is leaving"))
        with contextlib.suppress(SupervisionError):
            self._attendants.ask_to_leave.call()

    def ask_to_save(self) -> None:
        if self._is_script:
            self.warned = True
            self.send_signal(signal.SIGTERM)
        with contextlib.suppress(SupervisionError):
            self._attendants.ask_to_save.call()

    def pass_on(self, number: signal.Signals) -> None:
        """Signals every rank, and has `wait_for_ranks` give each the time to act on it."""
        self._signalled |= bool(self.pids) and not self._verdict.done()
        self.send_signal(number)
        if self.seat.preemptible:
            with contextlib.suppress(SupervisionError):
                self._attendants.end_if_sheltered.call(number)

    async def wait_for_ranks(self) -> None:
        """After a signal, one rank may be saving while another has already failed."""

        async def see_off(rank: int) -> None:
            with contextlib.suppress(SupervisionError):
                await self._workers.slice(ranks=rank).exit.call_one()

        if self._signalled:
            await asyncio.gather(*map(see_off, range(self.seat.ranks)))

    async def stop(self) -> None:
        with contextlib.suppress(SupervisionError):
            await self._procs.stop()

    def kill(self) -> None:
        self.condemn(Failure("ended by its supervisor"))
        self._procs.kill()

    def _berth_of(self, rank: int) -> Berth:
        return self._berths[rank // self.seat.local_ranks]

    def _seat_of(self, rank: int) -> Seat:
        berth, procs = self._berth_of(rank), self.seat.local_ranks
        index = berth.slot * procs + rank % procs
        return replace(self.seat, rank=rank, host_index=index, host_procs=berth.slots * procs)

    async def _unless_condemned(self, work: Coroutine[Any, Any, Any]) -> Any:
        working = asyncio.create_task(work)
        await asyncio.wait([working, self._verdict], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            working.cancel()
        elif not isinstance(working.exception(), SupervisionError) and not self._verdict.done():
            return working.result()
        return await self.failure()

    async def _call(self, actors: Any, rank: int, endpoint: str, *arguments: object) -> Any:
        """None if a script's rank has exited well. Any other end brings the verdict."""
        try:
            return await getattr(actors.slice(ranks=rank), endpoint).call_one(*arguments)
        except SupervisionError:
            await self._exited[rank].wait()
            return None

    async def _on_every_rank(self, endpoint: str, argument: Callable[[int], object]) -> Any:
        calls = [
            asyncio.create_task(self._call(self._workers, rank, endpoint, argument(rank)))
            for rank in range(self.seat.ranks)
        ]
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
                    answers: list[Raised | None] = await asyncio.gather(
                        *(self._call(self._attendants, r, "raised") for r in range(self.seat.ranks))
                    )
                    primary = [raised for raised in answers if raised and not raised.secondary]
                    if primary:
                        return min(primary, key=lambda raised: raised.at)
                    if self.dismissed and all(answers):
                        break  # They have left as they were told to, so no other cause will come.
                    await asyncio.sleep(0.01)
        return first


def _in_a_row(actors: Any) -> Any:
    """Ranks run through the hosts in order."""
    return actors.flatten("ranks")
