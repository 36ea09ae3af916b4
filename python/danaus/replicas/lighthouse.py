"""A run's Lighthouse: the actor that hosts it, and the handle that outlives that actor."""

import asyncio
import contextlib
import os
import secrets
import shutil
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

from danaus._quorum import Lighthouse
from danaus.actor import Actor, SupervisionError, concurrent_endpoint, endpoint, this_host
from danaus.replicas.job import Event, Job

CONTROL_PRELOAD = (__name__, "danaus.replicas.supervisor", "concurrent.futures.thread")
"""One template serves the Lighthouse and the supervisors."""
_HEARTBEAT_SECONDS = 5.0


class LighthouseActor(Actor):
    def __init__(self, address: str, options: dict[str, Any]) -> None:
        self._lighthouse = Lighthouse(address, **options)

    @concurrent_endpoint
    async def events(self, after: int) -> list[Event]:
        return await asyncio.to_thread(self._lighthouse.events, after, 1.0)

    @endpoint
    async def status(self) -> dict[str, Any]:
        return self._lighthouse.status()

    @endpoint
    async def obey(self, order: str, *arguments: int) -> None:
        getattr(self._lighthouse, order)(*arguments)


class Keeper:
    """Starts each Lighthouse at one address and on one state file, so that it takes over."""

    def __init__(self, job: Job, ip: str, on_start: Callable[[int], None]) -> None:
        self._job, self._on_start = job, on_start
        self._folder = job.out / ".lighthouse"
        self._orders: dict[tuple[str, int | None], tuple[int, ...]] = {}
        self._lost = asyncio.Event()
        self._starts = 0
        self.pid = 0
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700)
        self.key_file = job.key_file or os.environ.get("DANAUS_KEY_FILE") or self._make_key()
        # Bound but not listening: it keeps the port for us while there is no Lighthouse.
        self._reservation = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((ip, 0))
        port = self._reservation.getsockname()[1]
        self.address = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
        self._start()

    async def events(self) -> AsyncIterator[Event]:
        """Each event once and in order, through any number of replacements."""
        seen = 0
        while True:
            pid = (await self._procs.pids)[0]
            self._on_start(pid)
            self.pid = 0 if self._lost.is_set() else pid
            with contextlib.suppress(SupervisionError):
                while True:
                    for event in await self._actor.events.call_one(seen):
                        seen = event.pop("number")
                        yield event
            await self._lost.wait()
            self._lost.clear()
            await self._procs.kill()
            self._start()

    @property
    def name(self) -> str:
        return f"lighthouse-{self._starts}."

    def replace(self) -> None:
        self.pid = 0
        self._starts += 1
        self._lost.set()

    async def status(self) -> dict[str, Any] | None:
        """None while there is no Lighthouse."""
        with contextlib.suppress(SupervisionError):
            return await self._actor.status.call_one()
        return None

    def order(self, order: str, *arguments: int) -> None:
        """Calls a method of this Lighthouse, and of its replacements."""
        self._orders[order, arguments[0] if arguments else None] = arguments
        with contextlib.suppress(SupervisionError):
            self._actor.obey.call_one(order, *arguments)

    async def close(self) -> None:
        await self._procs.kill()
        self._reservation.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _make_key(self) -> str:
        path = self._folder / "key"
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(32))
        return str(path)

    def _start(self) -> None:
        job = self._job
        options = {
            "state_file": str(self._folder / "state"),
            "key_file": self.key_file,
            "replicas": job.replicas,
            "min_replicas": job.min_replicas,
            "total_steps": job.steps,
            "join_timeout": job.join_timeout,
            "hang_timeout": job.hang_timeout,
            "heartbeat_timeout": job.hang_timeout or _HEARTBEAT_SECONDS,
        }
        self._procs = this_host().spawn_procs(
            name=f"{self.name}proc", preload=CONTROL_PRELOAD, log_dir=job.out / "logs"
        )
        self._actor = self._procs.spawn(f"{self.name}actor", LighthouseActor, self.address, options)
        for (order, _), arguments in list(self._orders.items()):
            self.order(order, *arguments)
