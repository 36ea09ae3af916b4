"""The orchestrator's handle on one worker, from attaching to it until it is lost or let go."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable
from typing import Any

from danaus.actor import MeshFailure, ProcMesh, SupervisionError, attach_to_workers
from danaus.errors import DanausError
from danaus.replicas.berth import Berth, spawn_trainers
from danaus.replicas.job import Job
from danaus.replicas.porter import Porter, Survey
from danaus.replicas.record import Record

_numbers = itertools.count()


class HostError(Exception):
    """A host cannot be used. The text names it."""


class Host:
    survey: Survey

    def __init__(self, job: Job, address: str, position: int, record: Record) -> None:
        self.address, self._job, self._position, self._record = address, job, position, record
        self.tenants: list[int | None] = [None] * job.where.berths_per_host(job.replicas)
        """The replica in each berth."""
        self.unfit_for: set[int] = set()
        self.leaving = False
        self.is_warm = False
        """A trainer would start there with no imports to do."""
        loop = asyncio.get_running_loop()
        self.retired: asyncio.Future[str] = loop.create_future()
        self._porter_failure: asyncio.Future[MeshFailure] = loop.create_future()
        self._procs: ProcMesh | None = None
        self._porter_name = ""

    def __str__(self) -> str:
        return f"{self.survey.name} ({self.address})"

    @property
    def is_empty(self) -> bool:
        return all(tenant is None for tenant in self.tenants)

    async def open(self) -> None:
        """Raises HostError."""
        try:
            self._mesh = attach_to_workers(workers=[self.address], key_file=self._job.key_file)
            await self._mesh.initialized
        except (DanausError, OSError, ValueError) as error:
            raise HostError(str(error)) from None
        await self._start_porter()
        if self.survey.objection:
            self.close()
            raise HostError(f"the host {self} cannot be used: {self.survey.objection}")
        self._record_agent()

    async def loss(self) -> str:
        """Waits until the host is gone. A worker that outlives its agent starts another."""
        while True:
            with contextlib.suppress(SupervisionError):
                await self._porter.hold.call_one()
            cause, before = (await self._porter_failure).cause, self.survey
            self.close()
            try:
                await self._start_porter()
            except HostError:
                self._record_agent_failure(before, cause)
                return cause
            if self.survey.agent_pid != before.agent_pid:
                self._record_agent_failure(before, cause)
                self._record_agent()

    def preemption(self) -> Awaitable[str]:
        return self._mesh.preempted

    def departure(self) -> Awaitable[str]:
        return self._mesh.lost

    def notice(self, failure: MeshFailure) -> None:
        ours = self._porter_name and self._porter_name in failure.mesh_name
        if ours and not self._porter_failure.done():
            self._porter_failure.set_result(failure)

    async def answers(self) -> bool:
        """A silent host keeps this waiting until it is heard from, or given up."""
        try:
            await self._porter.ping.call_one()
        except SupervisionError:
            return False
        return True

    def berth(self, slot: int) -> Berth:
        where, slots = self._job.where, len(self.tenants)
        if where.is_one_machine:
            slot += self._position * slots
            slots *= where.hosts_needed(self._job.replicas)
        return Berth(self.survey.name, self.survey.cores, slot, slots, self.address, self._porter)

    async def warm_up(self) -> None:
        """Has the trainers' template do its imports before a replica needs it."""
        procs = spawn_trainers(self._job, [self.berth(0)], f"warm-up-{next(_numbers)}", 1)
        with contextlib.suppress(SupervisionError):
            await procs.initialized
            self.is_warm = True
            self._record.note("spare_ready", host=self.survey.name, address=self.address)
        procs.kill()

    def crash(self, with_worker: bool) -> None:
        with contextlib.suppress(SupervisionError):
            self._porter.crash_host.call_one(with_worker)

    def close(self) -> Awaitable[Any] | None:
        procs, self._procs = self._procs, None
        return procs.kill() if procs else None

    async def _start_porter(self) -> None:
        self._porter_name = name = f"porter-{next(_numbers)}."
        self._porter_failure = asyncio.get_running_loop().create_future()
        try:
            self._procs = self._mesh.spawn_procs(
                name=f"{name}proc", preload=(Porter.__module__,), log_dir=self._job.out / "logs"
            )
            self._porter = self._procs.spawn(f"{name}actor", Porter)
            self.survey = await self._porter.survey.call_one(self._job)
        except (SupervisionError, DanausError) as error:
            self.close()
            raise HostError(f"the worker at {self.address} cannot start a proc: {error}") from None

    def _record_agent(self) -> None:
        self._record.proc("proc_started", "agent", self.survey.agent_pid, host=self.survey.name)

    def _record_agent_failure(self, survey: Survey, cause: str) -> None:
        if not self.leaving:
            account = {"host": survey.name, "cause": cause, "traceback": None}
            self._record.proc("proc_failed", "agent", survey.agent_pid, **account)
