"""Runs a job from the main thread, and says how it went."""

import signal
from pathlib import Path

from danaus.actor import this_proc
from danaus.replicas.job import Job, Outcome, Totals
from danaus.replicas.journal import finite
from danaus.replicas.orchestrator import Orchestrator
from danaus.replicas.views import complain, say
from danaus.train.files import write_json

_SUMMARY_FORMAT = 1


def run(job: Job) -> Outcome:
    (job.out / "logs").mkdir(exist_ok=True)
    orchestrator = this_proc().spawn("orchestrator", Orchestrator, job)
    running = orchestrator.run.call_one()

    def interrupt(number: int, _frame: object) -> None:
        orchestrator.interrupt.broadcast(signal.Signals(number))

    earlier = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        outcome: Outcome = running.get()
        return outcome
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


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
