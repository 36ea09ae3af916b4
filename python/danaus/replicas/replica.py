"""The orchestrator's handle on one replica, through its supervisor."""

import contextlib
import time
from typing import Any, Literal

from danaus.actor import Port, SupervisionError, this_host
from danaus.replicas.job import Event, Failure, Job
from danaus.replicas.lighthouse import CONTROL_PRELOAD
from danaus.replicas.seat import Seat
from danaus.replicas.supervisor import Supervisor

State = Literal["down", "waiting", "running", "finished", "resting", "given up"]
"""One that is down is about to start. One that is waiting has no host."""


class Replica:
    def __init__(self, job: Job, number: int, lighthouse: str, events: Port[Event]) -> None:
        self._job, self._lighthouse, self._events = job, lighthouse, events
        self.number = number
        self.state: State = "down"
        self.incarnation = 0
        self.evicted = 0
        """The last incarnation that the Lighthouse has evicted."""
        self.left = 0
        """The last one that left of its own accord."""
        self.dismissed = 0
        """The last one that was told to leave its host."""
        self.warned = 0
        """The last one that was asked to save, as its host is leaving."""
        self.struck = 0
        """The last one that a fault was injected into."""
        self.seen_at = time.monotonic()
        """When it last started, or was known to the Lighthouse."""
        self.first_failure: Failure | None = None
        """Since it last contributed to a commit."""
        self.last_failure: Failure | None = None
        self.result: Any = None
        self.supervisor_pid = 0
        self.supervisors_in_a_row = 0
        self._supervisors = 0
        self._credited_after = -1

    @property
    def healthy(self) -> bool:
        return self.state == "running" and self.evicted < self.incarnation

    @property
    def is_leaving(self) -> bool:
        return self.dismissed >= self.incarnation

    @property
    def proven(self) -> bool:
        """It has contributed to a commit since it was last evicted."""
        return self._credited_after == self.evicted

    @property
    def unexplained(self) -> bool:
        """It is out of the quorum, and its supervisor has yet to say why."""
        return self.state in ("running", "finished") and self.evicted >= self.incarnation

    def account(self, failure: Failure) -> str:
        return f"replica {self.number}, rank {failure.rank}: {failure.cause}"

    def has_failed_since(self, known: Failure | None) -> bool:
        return self.last_failure is not known

    def contributed(self) -> None:
        if not self.proven:
            self._credited_after = self.evicted
            self.first_failure = None
            self.supervisors_in_a_row = 0
            self.tell("credit")

    def failed(self, failure: Failure) -> None:
        self.state = "down"
        self.first_failure, self.last_failure = self.first_failure or failure, failure

    def dismiss(self, at_once: bool) -> None:
        self.dismissed = self.incarnation
        self.tell("dismiss", self.incarnation, at_once)

    def ask_to_save(self) -> None:
        if self.warned < self.incarnation:
            self.warned = self.incarnation
            self.tell("ask_to_save", self.incarnation)

    @property
    def supervisor_name(self) -> str:
        return f"supervisor-{self.number}.{self._supervisors}."

    def start_supervisor(self) -> None:
        job = self._job
        seat = Seat(
            self.number,
            job.replicas,
            self.incarnation,
            job.ranks,
            self._lighthouse,
            hosts=job.where.hosts_per_replica,
            preemptible=not job.where.is_local,
        )
        self._procs = this_host().spawn_procs(
            name=f"{self.supervisor_name}proc", preload=CONTROL_PRELOAD, log_dir=job.out / "logs"
        )
        self._supervisor = self._procs.spawn(
            f"{self.supervisor_name}actor", Supervisor, job, seat, self._events
        )
        self.serve()

    def serve(self) -> None:
        with contextlib.suppress(SupervisionError):
            # Nobody waits for a reply, so an error in it fails the actor and is heard of.
            self._supervisor.serve.broadcast()

    async def supervisor_started(self) -> int:
        self.supervisor_pid = (await self._procs.pids)[0]
        return self.supervisor_pid

    def forget_supervisor(self) -> None:
        self._procs.kill()
        self._supervisors += 1
        self.supervisors_in_a_row += 1
        # It may have started one more incarnation than it told of.
        self.incarnation += 1

    def tell(self, endpoint: str, *arguments: object) -> None:
        with contextlib.suppress(SupervisionError):
            getattr(self._supervisor, endpoint).call_one(*arguments)

    async def invoke(self, method: str) -> Any:
        return await self._supervisor.invoke.call_one(self.incarnation, method)

    async def kill(self) -> None:
        await self._procs.kill()
