"""The actor that runs a job: it owns the Lighthouse and the supervisors, and keeps the record."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from danaus import _link
from danaus.actor import (
    Actor,
    Channel,
    MeshFailure,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
    this_host,
)
from danaus.replicas import journal, lighthouse, requests
from danaus.replicas.duties import Duties
from danaus.replicas.fleet import Fleet, Supply
from danaus.replicas.host import HostError
from danaus.replicas.housing import Housing
from danaus.replicas.injector import Fault, Injector
from danaus.replicas.job import Event, Failure, Job, Outcome
from danaus.replicas.record import Record
from danaus.replicas.replica import Replica
from danaus.replicas.supervisor import BACK_OFF
from danaus.replicas.worker import Raised

_TICK_SECONDS = 0.25
_SCRIPT_GRACE_SECONDS = 30.0
_STALL_SECONDS = 30.0
_CLEAN_UP_SECONDS = 300.0
_LEAST_START_SECONDS = 300.0
_GOODBYE_SECONDS = 5.0
_TRIES = len(BACK_OFF)
_EVICTIONS = {
    "hang": "it made no progress, so it was taken for hung",
    "silent": "it fell silent, and was fenced",
    "nan": "its gradient was not finite",
    "diverged": "its weights differ from the other replicas'",
    "unreachable": "it could not reach the other replicas",
    "state_lost": "every holder of the state was lost before it had healed",
}


class Orchestrator(Actor):
    def __init__(self, job: Job, workers: Sequence[str], supply: Supply | None) -> None:
        self._job, self._workers = job, workers
        self._injector = Injector(job.faults, job.ranks)
        self._replicas: list[Replica] = []
        self._duties = Duties(self._fail)
        self._record = Record(job)
        self._fleet = Fleet(job, supply, self._record, self._duties)
        self._housing = Housing(job, self._fleet, self._replicas, self._record, self._duties)
        self._over = asyncio.Event()
        self._errors: list[str] = []
        self._closing: dict[str, Any] = {}
        self._signal: signal.Signals | None = None
        self._founded = False
        self._quorum: list[int] = []
        self._steps_ended: str | None = None
        self._first_cause: str | None = None
        self._lighthouse_failures = 0
        self._loss_of_state: str | None = None
        self._doomed = False
        self._last_left_at_notice = False
        self._furthest_loss = self._losses_there = 0

    @concurrent_endpoint
    async def run(self) -> Outcome:
        record = self._record
        record.proc("proc_started", "controller", os.getpid(), format=journal.FORMAT)
        requests.clear(self._job.out)
        try:
            self._duties.start(self._start())
            await self._over.wait()
        finally:
            self._over.set()
            self._duties.cancel()
            await asyncio.gather(*(replica.kill() for replica in self._replicas))
            await self._fleet.close(_GOODBYE_SECONDS)
            if self._replicas:
                await self._keeper.close()
            if trouble := record.close():
                self._errors.append(trouble)
            requests.clear(self._job.out)
        results = {r.number: r.result for r in self._replicas if r.state == "finished"}
        totals = record.progress.totals()
        return Outcome(totals, results, self._closing, tuple(self._errors), self._signal)

    @endpoint
    async def interrupt(self, number: signal.Signals) -> None:
        again, self._signal = self._signal is not None, self._signal or number
        script = self._job.steps is None
        if again or not self._replicas or not (script or self._founded):
            self._over.set()
            return
        if script:
            for replica in self._replicas:
                replica.tell("rest", number)
            asyncio.get_running_loop().call_later(_SCRIPT_GRACE_SECONDS, self._over.set)
        else:
            self._keeper.order("request_stop")
        self._duties.start(self._announce_stop(number))
        self._duties.announce_change()

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._fleet.notice(failure)
        if self._over.is_set() or not self._replicas:
            return True
        account = {"cause": failure.cause, "traceback": failure.traceback or None}
        if this_host().agent_pid != self._agent_pid:
            self._agent_lost(failure.cause)
        elif self._keeper.name in failure.mesh_name:
            self._record.proc("proc_failed", "lighthouse", failure.pid, **account)
            self._lighthouse_failed(failure)
        else:
            for replica in self._replicas:
                if replica.supervisor_name in failure.mesh_name:
                    pid, number = replica.supervisor_pid, replica.number
                    self._record.proc("proc_failed", "supervisor", pid, replica=number, **account)
                    self._supervisor_failed(replica, failure)
        return True

    async def _start(self) -> None:
        job = self._job
        try:
            if self._workers:
                await self._fleet.open(self._workers)
            self._keeper = keeper = lighthouse.Keeper(
                job, _address_facing(self._workers), self._lighthouse_started
            )
        except (HostError, OSError, ValueError) as error:
            self._fail(str(error))
            return
        self._agent_pid = this_host().agent_pid
        if job.where.is_local:
            job = replace(job, env={**job.env, "DANAUS_KEY_FILE": keeper.key_file})
        port, self._news = Channel[Event].open()
        self._replicas += [Replica(job, n, keeper.address, port) for n in range(job.replicas)]
        self._record.proc("proc_started", "agent", self._agent_pid)
        for replica in self._replicas:
            self._start_supervisor(replica)
        for duty in (self._hear_lighthouse, self._hear_replicas, self._watch, self._conclude):
            self._duties.start(duty())
        self._duties.start(self._inject_faults())
        self._duties.start(self._kill_on_request())
        if self._workers:
            self._duties.start(self._evacuate())

    def _fail(self, error: str) -> None:
        if not self._over.is_set():
            self._errors.append(error)
            self._over.set()

    def _in_state(self, *states: str) -> list[Replica]:
        return [replica for replica in self._replicas if replica.state in states]

    async def _announce_stop(self, number: signal.Signals) -> None:
        # Its answer shows that the Lighthouse has the order.
        await self._keeper.status()
        self._record.note("stopping", signal=number.name)

    def _start_supervisor(self, replica: Replica) -> None:
        async def announce() -> None:
            pid = await replica.supervisor_started()
            self._record.proc("proc_started", "supervisor", pid, replica=replica.number)

        replica.start_supervisor()
        self._duties.start(announce())

    def _supervisor_failed(self, replica: Replica, failure: MeshFailure) -> None:
        needed = replica.state != "given up" and (self._job.steps or replica.state != "finished")
        if needed:
            self._replica_failed(replica, Failure(f"its supervisor failed: {failure.cause}"))
        replica.forget_supervisor()
        if needed and replica.supervisors_in_a_row < _TRIES:
            self._start_supervisor(replica)
        elif needed:
            self._give_up(replica)

    def _agent_lost(self, cause: str) -> None:
        if not self._over.is_set():
            self._record.proc("proc_failed", "agent", self._agent_pid, cause=cause, traceback=None)
            self._fail(f"the host agent was lost, and all procs with it: {cause}")

    def _lighthouse_started(self, pid: int) -> None:
        self._record.proc("proc_started", "lighthouse", pid)

    def _lighthouse_failed(self, failure: MeshFailure) -> None:
        self._keeper.replace()
        self._injector.failed(None)
        self._lighthouse_failures += 1
        if self._lighthouse_failures == _TRIES:
            self._fail(f"the Lighthouse failed {_TRIES} times with no commit: {failure.cause}")

    async def _hear_lighthouse(self) -> None:
        async for event in self._keeper.events():
            if self._over.is_set():
                return
            if not self._doomed or event["event"] == "evicted":
                getattr(self, f"_on_{event['event']}")(event)
                self._duties.announce_change()

    def _on_founded(self, event: Event) -> None:
        step = event["step"]
        if step < self._record.progress.step or (self._loss_of_state and step > 0):
            cause = self._loss_of_state or "the run ended without saving its last steps"
            self._record.note("rollback", t=event["t"], step=step, cause=cause)
        elif step > 0:
            self._record.note("resumed", t=event["t"], step=step)
        self._founded = True

    def _on_quorum(self, event: Event) -> None:
        self._quorum = event["replicas"]
        self._record.add(event)

    def _on_nonfinite(self, event: Event) -> None:
        self._record.add(event)

    def _on_unsaved(self, event: Event) -> None:
        cause = f"the Lighthouse cannot save its state, so it cannot be replaced: {event['cause']}"
        self._record.note("warning", cause=cause)

    def _on_commit(self, event: Event) -> None:
        self._record.add(event)
        self._injector.committed(event["t"])
        self._lighthouse_failures = 0
        for number in event["replicas"]:
            self._replicas[number].contributed()

    def _on_evicted(self, event: Event) -> None:
        replica, incarnation = self._replicas[event["replica"]], event["incarnation"]
        replica.evicted = max(replica.evicted, incarnation)
        if event["reason"] == "left":
            self._last_left_at_notice = max(replica.dismissed, replica.warned) >= incarnation
            if not self._last_left_at_notice:
                replica.left = incarnation
        if self._job.steps is None and event["reason"] in ("left", "died"):
            self._duties.start(self._bound_clean_up(replica, incarnation, event["step"]))
        self._end_incarnation(event)

    async def _bound_clean_up(self, replica: Replica, incarnation: int, step: int) -> None:
        """A script may hang on its way out. Once the training is over, it may take its time."""
        limit = self._job.hang_timeout or _CLEAN_UP_SECONDS
        await asyncio.sleep(limit)
        await self._duties.until(lambda: self._founded and self._record.progress.step > step)
        if replica.state == "running":
            replica.tell("evict", incarnation, f"it left the run, and had not ended in {limit:g} s")

    def _on_stalled(self, event: Event) -> None:
        """To kill the last holder is to lose steps, so it gets more time than any other."""

        def end_unless_recovered() -> None:
            if self._record.progress.step <= event["step"] and not self._steps_ended:
                self._end_incarnation(event)

        cause = f"replica {event['replica']} does not respond, and neither does any other holder"
        self._record.note("warning", cause=f"{cause}: waiting {_STALL_SECONDS:g} s more")
        asyncio.get_running_loop().call_later(_STALL_SECONDS, end_unless_recovered)

    def _end_incarnation(self, event: Event) -> None:
        # For the other reasons, the supervisor has a better account of its own.
        if cause := _EVICTIONS.get(event["reason"]):
            self._replicas[event["replica"]].tell("evict", event["incarnation"], cause)

    def _on_poisoned(self, event: Event) -> None:
        self._record.add(event)
        self._errors.append(
            f"step {event['step']} cannot commit: microbatch {event['microbatch']} "
            "gave a gradient that is not finite each time it was tried"
        )

    def _on_finished(self, event: Event) -> None:
        self._steps_ended = event["reason"]

    def _on_state_lost(self, event: Event) -> None:
        step, job = event["step"], self._job
        self._founded, self._steps_ended = False, None
        self._loss_of_state = loss = f"every holder of the state was lost at step {step}"
        ended = event["reason"] == "left" and not self._last_left_at_notice
        if job.steps is None and (ended or self._in_state("finished")):
            self._end_latecomers()
            return
        self._losses_there = 1 if step > self._furthest_loss else self._losses_there + 1
        self._furthest_loss = max(step, self._furthest_loss)
        if self._signal:
            self._doom(f"{loss}, before it was saved")
        elif step > 0 and job.has_checkpoint and not job.has_checkpoint():
            self._doom(f"{loss}, and there is no checkpoint")
        elif step > 0 and self._losses_there == _TRIES:
            self._doom(f"{loss}, and {_TRIES} tries have got no further")

    def _end_latecomers(self) -> None:
        """The script has ended elsewhere, so a replica that is behind would only start it over."""
        for replica in self._in_state("down", "waiting", "running"):
            if replica.left != replica.incarnation or not replica.left:
                replica.tell("rest", signal.SIGKILL)

    def _end_stranded(self) -> None:
        """Those that start over while too few are left for a quorum would wait for ever."""
        too_few = len(self._in_state("down", "waiting", "running")) < self._job.min_replicas
        if too_few and self._in_state("finished") and self._loss_of_state and not self._founded:
            self._end_latecomers()

    def _doom(self, error: str) -> None:
        """Ends the run once the causes are in: the Lighthouse sees a death before its account."""

        async def explain() -> None:
            await self._duties.until(lambda: not any(r.unexplained for r in self._replicas))
            causes = [r.account(r.last_failure) for r in self._replicas if r.last_failure]
            self._fail("\n  ".join([error, *causes]))

        self._doomed = True
        self._duties.start(explain())

    async def _hear_replicas(self) -> None:
        while True:
            message = await self._news.recv()
            if "news" not in message:
                self._record.add(message)
                continue
            replica = self._replicas[message["replica"]]
            if message["incarnation"] >= replica.incarnation:
                getattr(self, f"_on_replica_{message['news']}")(replica, message)
                self._duties.announce_change()

    def _on_replica_started(self, replica: Replica, news: Event) -> None:
        replica.state, replica.incarnation = "running", news["incarnation"]
        replica.seen_at = time.monotonic()
        for rank, (pid, host) in enumerate(zip(news["pids"], news["hosts"], strict=True)):
            self._record.proc("proc_started", "trainer", pid, **_about(news), rank=rank, host=host)
        self._end_stranded()

    def _on_replica_failed(self, replica: Replica, news: Event) -> None:
        failure: Failure = news["failure"]
        # A supervisor can outlive the agent for long enough to be the first with the news.
        ours = f"was lost with its host agent (pid {self._agent_pid})"
        if self._job.where.is_local and failure.cause.startswith(ours):
            self._agent_lost(failure.cause)
            return
        account = {"host": news["host"], **_about(news), **vars(failure)}
        self._record.proc("proc_failed", "trainer", news["pid"], **account)
        self._replica_failed(replica, failure)
        if not self._signal and not self._in_state("finished"):
            for resting in self._in_state("resting"):
                resting.state = "down"
                resting.tell("resume")

    def _on_replica_finished(self, replica: Replica, news: Event) -> None:
        replica.state, replica.result = "finished", news["result"]
        self._record.note("replica_finished", **_about(news))
        if self._job.steps is None:
            self._keeper.order("give_up", replica.number)
            self._housing.release(replica)
            self._end_stranded()

    def _on_replica_resting(self, replica: Replica, news: Event) -> None:
        replica.state = "resting"
        self._housing.release(replica)

    def _on_replica_unplaced(self, replica: Replica, news: Event) -> None:
        self._housing.place(replica)

    def _on_replica_vacated(self, replica: Replica, news: Event) -> None:
        replica.state = "down"
        self._record.note("replica_left", **_about(news))
        self._keeper.order("confirm_dead", replica.number, replica.incarnation)
        self._injector.failed(replica.number)

    def _on_replica_exhausted(self, replica: Replica, news: Event) -> None:
        if self._workers and self._housing.move(replica):
            replica.serve()
        else:
            self._give_up(replica)

    def _replica_failed(self, replica: Replica, failure: Failure) -> None:
        replica.failed(failure)
        self._keeper.order("confirm_dead", replica.number, replica.incarnation)
        self._injector.failed(replica.number)
        self._duties.announce_change()

    def _give_up(self, replica: Replica) -> None:
        replica.state = "given up"
        self._housing.release(replica)
        first = replica.first_failure or replica.last_failure
        assert first is not None
        self._first_cause = self._first_cause or replica.account(first)
        cause = f"it failed {_TRIES} times in a row with no commit, first with {first.cause}"
        self._record.note("given_up", replica=replica.number, cause=cause)
        self._keeper.order("give_up", replica.number)
        left = self._job.replicas - len(self._in_state("given up"))
        if left < self._job.min_replicas:
            which = "too many replicas were" if left else "every replica was"
            self._fail(f"{which} given up. The first cause: {self._first_cause}")

    async def _watch(self) -> None:
        """Redraws the view, and finds a trainer that hangs before the Lighthouse knows of it."""
        limit = max(_LEAST_START_SECONDS, self._job.join_timeout)
        while True:
            self._record.refresh()
            await asyncio.sleep(_TICK_SECONDS)
            self._end_if_homeless()
            unseen = [r for r in self._in_state("running") if time.monotonic() > r.seen_at + limit]
            if unseen and self._job.steps and (status := await self._keeper.status()):
                for replica in unseen:
                    replica.seen_at = time.monotonic()
                    if replica.number not in status["members"] + status["joiners"]:
                        cause = f"it did not reach the Lighthouse in {limit:g} s"
                        replica.tell("evict", replica.incarnation, cause)

    def _end_if_homeless(self) -> None:
        housed = self._in_state("down", "running", "finished")
        # One that waits may have a host by now, which has yet to answer.
        housed += [r for r in self._in_state("waiting") if self._fleet.assign(r.number)]
        too_few = self._in_state("waiting") and len(housed) < self._job.min_replicas
        if too_few and not self._fleet.expects_hosts():
            self._fail(f"too few hosts are left: {self._fleet.last_loss}")

    async def _evacuate(self) -> None:
        while True:
            await self._duties.until(self._housing.exposed)
            status = await self._keeper.status()
            if status and not (status["finished"] or self._signal):
                self._housing.evacuate(status["holders"])
            await asyncio.sleep(_TICK_SECONDS)

    async def _inject_faults(self) -> None:
        while True:
            await self._duties.until(lambda: self._injector.due_at() and not self._steps_ended)
            await asyncio.sleep(max((self._injector.due_at() or 0) - time.time(), 0.01))
            status = await self._keeper.status()
            if not status or status["finished"] or self._signal or not self._keeper.pid:
                continue
            # Or injected faults alone could have a replica given up.
            healthy = {r.number for r in self._replicas if r.healthy and r.proven}
            healthy -= self._condemned()
            if fault := self._injector.choose(healthy & set(status["holders"]), time.time()):
                self._inject(fault)

    async def _kill_on_request(self) -> None:
        while True:
            for number, incarnation in requests.take_kills(self._job.out):
                status = await self._keeper.status() or {"holders": [number]}
                if number >= len(self._replicas):
                    continue
                victim = self._replicas[number]
                if victim.state != "running" or victim.incarnation != incarnation:
                    continue
                if set(status["holders"]) - self._condemned() == {number}:
                    cause = f"replica {number} was not killed: it alone holds the state"
                    self._record.note("warning", cause=cause)
                else:
                    self._inject(Fault("kill", number, 0))
            await asyncio.sleep(_TICK_SECONDS)

    def _condemned(self) -> set[int]:
        """Replicas that may still hold the state, but will not for long."""
        return {r.number for r in self._replicas if r.is_leaving or r.struck >= r.incarnation}

    def _inject(self, fault: Fault) -> None:
        self._record.note("fault_injected", kind=fault.kind, replica=fault.replica)
        if fault.replica is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._keeper.pid, signal.SIGKILL)
            return
        victim = self._replicas[fault.replica]
        victim.struck = victim.incarnation
        if fault.kind == "host":
            self._fleet.crash(self._housing.host_of(victim, fault.rank))
        else:
            victim.tell("inject", victim.incarnation, fault.kind, fault.rank)

    async def _conclude(self) -> None:
        if self._job.steps is None:
            await self._duties.until(self._scripts_are_over)
        else:
            while method := await self._next_closing():
                await self._close_with(method)
        self._over.set()

    def _scripts_are_over(self) -> bool:
        """One that waits for a host has nothing left to do once another has finished."""
        awaited = self._in_state("waiting") and not self._in_state("finished")
        return not (awaited or self._in_state("down", "running"))

    async def _next_closing(self) -> str | None:
        """Asked anew each time: after a rollback, the steps may end in another way."""
        await self._duties.until(self._can_close)
        methods = self._job.closing.get(self._steps_ended or "", ())
        return next((method for method in methods if method not in self._closing), None)

    def _can_close(self) -> bool:
        """A whole run waits for replicas that are healing; a stopped one, only for its quorum."""
        awaited = self._in_state("down", "running")
        if self._steps_ended != "done" or self._signal:
            awaited = [r for r in awaited if r.number in self._quorum and r.healthy]
        return bool(self._steps_ended and self._in_state("finished") and not awaited)

    async def _close_with(self, method: str) -> None:
        """Calls it on one finished replica. If that one dies, it is left for another."""
        replica = self._in_state("finished")[0]
        known = replica.last_failure
        with contextlib.suppress(SupervisionError):
            result = await replica.invoke(method)
            if isinstance(result, Raised):
                self._errors.append(result.failure.cause)
                result = None
            if not isinstance(result, Failure):
                self._closing[method] = result
                return
        await self._duties.until(partial(replica.has_failed_since, known))


def _address_facing(workers: Sequence[str]) -> str:
    """This host's own IP address, as the workers reach it."""
    remote = [w for w in workers if w.startswith("tcp://") and not _link.is_loopback(w)]
    return (_link.interface(remote[0]) if remote else None) or "127.0.0.1"


def _about(news: Event) -> Event:
    return {key: news[key] for key in ("t", "replica", "incarnation")}
