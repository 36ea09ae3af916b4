"""Escalation: a replica restarts in place while it can, and moves when its host will not do."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from danaus.replicas.duties import Duties
from danaus.replicas.fleet import Fleet
from danaus.replicas.host import Host
from danaus.replicas.job import Job
from danaus.replicas.record import Record
from danaus.replicas.replica import Replica

_RETRY_SECONDS = 0.05
# A replica that fails on this many hosts more carries its fault with it.
_MOST_MOVES = 2


class Housing:
    def __init__(
        self, job: Job, fleet: Fleet, replicas: Sequence[Replica], record: Record, duties: Duties
    ) -> None:
        self._job, self._fleet, self._replicas = job, fleet, replicas
        self._record, self._duties = record, duties
        self._searches: dict[int, asyncio.Task[None]] = {}
        self._hosts: dict[int, list[Host]] = {}
        """Where each replica's latest incarnation was placed, in the order of its ranks."""
        self._moves: dict[int, list[int]] = defaultdict(list)
        """Which of its hosts each replica has changed since its last commit, by their order."""

    def place(self, replica: Replica) -> None:
        """Answers a supervisor that is about to start an incarnation."""
        self._stop_search(replica)
        if replica.proven:
            self._moves[replica.number].clear()
        self._searches[replica.number] = self._duties.start(self._search(replica))

    def release(self, replica: Replica) -> None:
        """For a replica that will not start again."""
        self._stop_search(replica)
        self._fleet.release(replica.number)

    def move(self, replica: Replica) -> bool:
        """Gives a replica that keeps failing another host, unless all replicas fail alike."""
        others = [r for r in self._replicas if r is not replica and r.state != "given up"]
        failure = replica.first_failure or replica.last_failure
        assert failure is not None
        if others and all(other.first_failure for other in others):
            return False
        hosts, moves = self._hosts[replica.number], self._moves[replica.number]
        which = (replica.last_failure or failure).rank // self._job.procs
        if which in moves:
            # That did not help, and an eviction blames rank 0 whichever rank was at fault.
            which = (which + 1) % len(hosts)
        cause = f"replica {replica.number} kept failing there, first with {failure.cause}"
        if len(moves) == _MOST_MOVES or not self._fleet.shun(replica.number, hosts[which], cause):
            return False
        moves.append(which)
        return True

    def host_of(self, replica: Replica, rank: int) -> Host:
        return self._hosts[replica.number][rank // self._job.procs]

    def exposed(self) -> list[Replica]:
        """Replicas that run on a host that is leaving."""
        return [
            replica
            for replica in self._replicas
            if replica.state == "running"
            and any(host.leaving for host in self._hosts[replica.number])
        ]

    def evacuate(self, holders: Sequence[int]) -> None:
        """Dismisses the exposed replicas. If they hold the only state, one stays and saves."""
        threatened = [replica for replica in self.exposed() if not replica.is_leaving]
        healthy = [r for number in holders if (r := self._replicas[number]).healthy]
        holding = [replica for replica in healthy if not replica.is_leaving]
        if healthy and not holding:
            # The others have died since it was dismissed, so it will not leave.
            healthy[0].ask_to_save()
        staying = []
        if not holders and self._job.steps is None:
            # Nothing is known of these scripts' states.
            staying = threatened
        elif holding and all(replica in threatened for replica in holding):
            staying = holding[:1]
        for replica in threatened:
            if replica in staying:
                replica.ask_to_save()
            else:
                replica.dismiss(at_once=replica not in holding)

    async def _search(self, replica: Replica) -> None:
        number = replica.number
        while True:
            hosts = self._fleet.assign(number)
            if hosts is None:
                self._set_waiting(replica, True)
                await self._duties.until(lambda: self._fleet.assign(number))
            elif not all(await asyncio.gather(*(host.answers() for host in hosts))):
                await asyncio.sleep(_RETRY_SECONDS)
            elif hosts == self._fleet.assign(number):
                break
        before, self._hosts[number] = self._hosts.get(number, hosts), hosts
        if hosts != before:
            names, addresses = [h.survey.name for h in hosts], [h.address for h in hosts]
            self._record.note("replica_moved", replica=number, hosts=names, addresses=addresses)
        self._set_waiting(replica, False)
        replica.tell("place", self._fleet.berths(number), hosts != before)

    def _set_waiting(self, replica: Replica, waiting: bool) -> None:
        if replica.state == ("down" if waiting else "waiting"):
            replica.state = "waiting" if waiting else "down"
            if waiting:
                self._record.note("replica_waiting", replica=replica.number)
            self._duties.announce_change()

    def _stop_search(self, replica: Replica) -> None:
        if search := self._searches.pop(replica.number, None):
            search.cancel()
