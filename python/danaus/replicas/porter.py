"""The actor that stands in for the controller on one host."""

import asyncio
import contextlib
import os
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from danaus.actor import Actor, concurrent_endpoint, endpoint, this_host
from danaus.errors import UsageError
from danaus.replicas.job import Job


@dataclass(frozen=True)
class Survey:
    name: str
    cores: int
    agent_pid: int
    objection: str | None
    """Why the run cannot use this host."""


class Porter(Actor):
    @endpoint
    async def survey(self, job: Job) -> Survey:
        cores = len(os.sched_getaffinity(0))
        return Survey(socket.gethostname(), cores, this_host().agent_pid, _objection(job))

    @endpoint
    async def ping(self) -> None:
        """Its answer shows that the host can be reached."""

    @concurrent_endpoint
    async def hold(self) -> None:
        """Never returns, so its caller learns when this proc is lost."""
        await asyncio.Event().wait()

    @endpoint
    async def send_signal(self, pid: int, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    @endpoint
    async def crash_host(self, with_worker: bool) -> None:
        """The `host` fault. The agent's procs, this one among them, end with it."""
        agent = this_host().agent_pid
        if with_worker:
            after_name = Path(f"/proc/{agent}/stat").read_text().rpartition(")")[2]
            os.kill(int(after_name.split()[1]), signal.SIGKILL)
        os.kill(agent, signal.SIGKILL)


def _objection(job: Job) -> str | None:
    if not (job.out / "events.jsonl").exists():
        return f"it does not see {job.out}: --out must be on a file system that all hosts share"
    try:
        if job.check_host:
            job.check_host()
    except UsageError as error:
        return str(error)
    return None
