"""A run's hosts: which replica has which berth, and what replaces a host that is gone."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from danaus.actor import MeshFailure
from danaus.actor._future import in_thread
from danaus.replicas.berth import Berth
from danaus.replicas.duties import Duties
from danaus.replicas.host import Host, HostError
from danaus.replicas.job import Job
from danaus.replicas.record import Record

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 300.0
# Hosts in a row that a scheduler may fail to deliver, before the run stops counting on one.
_REPLACEMENTS = 3


class Supply(Protocol):
    """A scheduler's allocation."""

    def replace(self, address: str) -> str: ...


class Fleet:
    """Has a place for each host that the run began with, and keeps each place filled."""

    def __init__(self, job: Job, supply: Supply | None, record: Record, duties: Duties) -> None:
        self._job, self._supply, self._record, self._duties = job, supply, record, duties
        self._known: dict[int, Host] = {}
        """Also those that are being opened."""
        self._hosts: dict[int, Host] = {}
        self._empty_since: dict[int, float] = {}
        """Places for which another host is sought."""
        self.last_loss = ""

    async def open(self, addresses: Sequence[str]) -> None:
        """Raises HostError for the first host that cannot be used."""
        opening = (self._open(place, address) for place, address in enumerate(addresses))
        opened = await asyncio.gather(*opening, return_exceptions=True)
        for place, host in enumerate(opened):
            if isinstance(host, BaseException):
                raise host
            self._hosts[place] = host
        for replica in range(self._job.replicas):
            self.assign(replica)
        for place, host in self._hosts.items():
            self._duties.start(self._keep_filled(place, host))

    def notice(self, failure: MeshFailure) -> None:
        for host in self._known.values():
            host.notice(failure)

    def hosts_of(self, replica: int) -> list[Host]:
        return [host for _, host in sorted(self._hosts.items()) if replica in host.tenants]

    def assign(self, replica: int) -> list[Host] | None:
        """Keeps the replica's berths on hosts that stay, and adds free ones. None if too few."""
        self.release(replica, lambda host: host.leaving or replica in host.unfit_for)
        missing = self._job.where.hosts_per_replica - len(self.hosts_of(replica))
        vacancies = self._vacancies(replica)
        if len(vacancies) < missing:
            # Half a replica trains nothing, and its berths may make another whole.
            self.release(replica)
            return None
        for host in vacancies[:missing]:
            host.tenants[host.tenants.index(None)] = replica
        return self.hosts_of(replica)

    def berths(self, replica: int) -> list[Berth]:
        return [host.berth(host.tenants.index(replica)) for host in self.hosts_of(replica)]

    def release(self, replica: int, which: Callable[[Host], bool] = lambda _: True) -> None:
        for host in filter(which, self.hosts_of(replica)):
            host.tenants[host.tenants.index(replica)] = None
            self._duties.announce_change()

    def shun(self, replica: int, host: Host, cause: str) -> bool:
        """Takes a replica off a host where it keeps failing, if another host is to be had."""
        alone = set(host.tenants) <= {replica, None}
        if not self._vacancies(replica) and not (alone and self._supply):
            return False
        host.unfit_for.add(replica)
        if alone and not host.retired.done():
            host.leaving = True
            host.retired.set_result(cause)
        return True

    def crash(self, host: Host) -> None:
        # Nothing would start a worker again that the user has started.
        host.crash(with_worker=self._supply is not None)

    def expects_hosts(self) -> bool:
        """A scheduler says when it gives up. A worker of the user's has a while to come back."""
        if any(host.leaving for host in self._hosts.values()):
            return True
        since = self._empty_since.values()
        patience = self._job.join_timeout
        return any(self._supply or time.monotonic() < at + patience for at in since)

    async def close(self, patience: float) -> None:
        ending = [done for host in self._known.values() if (done := host.close())]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*ending), patience)

    def _vacancies(self, replica: int) -> list[Host]:
        """A host that is still loading the trainers' libraries comes last."""
        free = [
            host
            for _, host in sorted(self._hosts.items())
            if None in host.tenants
            and not (host.leaving or replica in host.tenants or replica in host.unfit_for)
        ]
        return sorted(free, key=lambda host: host.is_empty and not host.is_warm)

    async def _open(self, place: int, address: str) -> Host:
        host = self._known[place] = Host(self._job, address, place, self._record)
        await host.open()
        return host

    async def _keep_filled(self, place: int, first: Host) -> None:
        host: Host | None = first
        while host:
            self._hosts[place] = host
            self._duties.announce_change()
            if host.is_empty:
                self._duties.start(host.warm_up())
            self.last_loss = f"the host {host} {await self._end_of(host)}"
            del self._hosts[place]
            host.close()
            self._empty_since[place] = time.monotonic()
            self._duties.announce_change()
            host = await (self._replace if self._supply else self._await_return)(place, host)
            self._empty_since.pop(place, None)

    async def _end_of(self, host: Host) -> str:
        """Waits until the host is lost, or is leaving and has no replica left."""
        about = {"host": host.survey.name, "address": host.address}
        loss, notice = asyncio.create_task(host.loss()), asyncio.ensure_future(host.preemption())
        vacated = asyncio.create_task(self._duties.until(lambda: host.leaving and host.is_empty))
        try:
            await asyncio.wait([loss, notice, host.retired], return_when=asyncio.FIRST_COMPLETED)
            if loss.done() and not notice.done():
                self._record.note("host_lost", **about, cause=loss.result())
                return f"was lost: {loss.result()}"
            event, cause = ("preempted", notice) if notice.done() else ("retired", host.retired)
            self._record.note(f"host_{event}", **about, cause=cause.result())
            host.leaving = True
            self._duties.announce_change()
            await asyncio.wait([loss, vacated], return_when=asyncio.FIRST_COMPLETED)
            return f"was {event}: {cause.result()}"
        finally:
            for task in (loss, notice, vacated):
                task.cancel()

    async def _replace(self, place: int, old: Host) -> Host:
        assert self._supply
        replace, address = self._supply.replace, old.address
        failures, pause = 0, _RETRY_SECONDS
        while True:
            try:
                address = await in_thread(partial(replace, address))
                return await self._open(place, address)
            except Exception as error:
                self.last_loss = f"no host replaces {old}: {error}"
                self._record.note("warning", cause=self.last_loss)
            if (failures := failures + 1) == _REPLACEMENTS:
                del self._empty_since[place]
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _await_return(self, place: int, old: Host) -> Host | None:
        if old.retired.done():
            return None
        if old.leaving:
            await old.departure()
        while True:
            with contextlib.suppress(HostError):
                return await self._open(place, old.address)
            await asyncio.sleep(_RETRY_SECONDS)
