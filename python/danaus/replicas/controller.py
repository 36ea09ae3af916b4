"""Runs a job from the main thread, and says how it went."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar
from weakref import WeakValueDictionary

from danaus import _link, config
from danaus.actor import this_proc
from danaus.replicas.fleet import Supply
from danaus.replicas.job import Job, Outcome, Totals
from danaus.replicas.journal import finite
from danaus.replicas.orchestrator import Orchestrator
from danaus.replicas.views import complain, say
from danaus.train.files import write_json

if TYPE_CHECKING:
    from danaus.job import Allocation

_SUMMARY_FORMAT = 1


def run(job: Job) -> Outcome:
    """Gets the hosts, runs the job, and gives the hosts back however that ends."""
    (job.out / "logs").mkdir(exist_ok=True)
    where = job.where
    if where.is_local:
        return _orchestrate(job, (), None)
    with config.configured(mesh_orphan_timeout=f"{round(where.host_timeout * 1000)}ms"):
        if where.hosts:
            return _orchestrate(replace(job, key_file=_link.key_file()), where.hosts, None)
        with contextlib.ExitStack() as held:
            try:
                allocation = _allocate(job, held)
            except _Interrupted as interruption:
                return Outcome.of_nothing(signal=interruption.args[0])
            except (RuntimeError, OSError, ValueError) as error:
                return Outcome.of_nothing(str(error))
            job = replace(job, key_file=allocation.key_file)
            return _orchestrate(job, allocation.addresses, _Lent(allocation))


class _Interrupted(BaseException):
    """A signal came while hosts were awaited."""


class _Lent:
    """An allocation that reaches the orchestrator, in this same process, without being copied."""

    _all: ClassVar[WeakValueDictionary[int, "Allocation"]] = WeakValueDictionary()

    def __init__(self, allocation: "Allocation") -> None:
        self._key = id(allocation)
        self._all[self._key] = allocation

    def replace(self, address: str) -> str:
        return self._all[self._key].replace(address)


def _allocate(job: Job, held: contextlib.ExitStack) -> "Allocation":
    from danaus.job import allocate

    def interrupt(number: int, _frame: object) -> None:
        raise _Interrupted(number)

    where, count = job.where, job.where.hosts_needed(job.replicas)
    say(f"Asking {where.on} for {count} {'host' if count == 1 else 'hosts'}")
    with _handling_signals(interrupt):
        wanted = allocate(
            where.on, count, name="danaus", gpus=where.gpus, shared=job.out, options=where.options
        )
        return held.enter_context(wanted)


def _orchestrate(job: Job, workers: Sequence[str], supply: Supply | None) -> Outcome:
    orchestrator = this_proc().spawn("orchestrator", Orchestrator, job, tuple(workers), supply)
    running = orchestrator.run.call_one()

    def interrupt(number: int, _frame: object) -> None:
        orchestrator.interrupt.broadcast(signal.Signals(number))

    with _handling_signals(interrupt):
        outcome: Outcome = running.get()
    return outcome


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    earlier = {n: signal.signal(n, handler) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, before in earlier.items():
            signal.signal(number, before)


def say_totals(totals: Totals, well: bool) -> None:
    tokens = f", {totals.tokens:,} tokens" if totals.tokens else ""
    say(f"\n{totals.steps} steps{tokens}, {totals.seconds:.1f} s")
    say(f"Faults{' survived' if well else ''}: {totals.failures}")
    if totals.failures and totals.steps:
        away = f"failed replicas were away for {totals.seconds_away:.1f} s in all"
        say(f"Time lost: {totals.seconds_lost:.2f} s by the survivors; {away}")


def conclude(out: Path, outcome: Outcome, whole: bool, **summary: object) -> int:
    """Writes `summary.json`, prints the errors, and gives the exit status."""
    totals, errors = outcome.totals, list(outcome.errors)
    content = {"format": _SUMMARY_FORMAT, **vars(totals), **summary}
    try:
        write_json(out / "summary.json", {key: finite(value) for key, value in content.items()})
    except OSError as error:
        errors.append(f"cannot write {out / 'summary.json'}: {error.strerror}")
    for text in errors:
        complain(text)
    if whole and not errors:
        return 0
    if totals.failures and not outcome.signal:
        complain(f"tracebacks are in {out / 'events.jsonl'}")
    return 130 if outcome.signal == signal.SIGINT else 1
