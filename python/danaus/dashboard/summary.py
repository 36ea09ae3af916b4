"""A history as the JSON that the page draws. All text in it is safe to print."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from danaus._text import printable
from danaus.dashboard.history import Failed, History
from danaus.dashboard.lives import Replica, slowest
from danaus.replicas import requests

_MOST_FAILURES = 1000
_MOST_SPANS = 2000
_LINE_CHARACTERS = 500
_TRACEBACK_CHARACTERS = 64 << 10
_LOG_BYTES = 8 << 10

Json = dict[str, Any]


def summarize(history: History) -> Json:
    commits, live = history.commits, requests.is_heard(history.out)
    replicas = [replica for _, replica in sorted(history.replicas.items())]
    numbered = list(enumerate(history.failures))[-_MOST_FAILURES:]
    loss = commits.losses[-1] if len(commits) else math.nan
    return {
        "name": _line(history.out.resolve().name),
        "live": live,
        "seconds": history.seconds,
        "step": commits.steps[-1] if len(commits) else 0,
        "loss": loss if math.isfinite(loss) else None,
        "eval_loss": _eval_loss(history),
        "tokens": commits.standing_tokens(),
        "rate": commits.recent_rate(),
        "goodput": commits.goodput(),
        "curves": commits.curves(),
        "evaluations": history.evaluations[:: 1 + len(history.evaluations) // _MOST_SPANS],
        "replicas": [_replica(replica, history.seconds, live) for replica in replicas],
        "slowest": slowest(replicas),
        "failure_count": len(history.failures),
        "failures": [_failure(history, number, failed) for number, failed in numbered],
        "tree": _tree(history, replicas, live),
        "notes": [(at, _line(text)) for at, text in history.notes],
        "unreadable": history.unreadable,
    }


def details(history: History, number: int) -> Json:
    """A failure's traceback, and the end of its process's output."""
    event = history.failures[number].event
    traceback = str(event.get("traceback") or "")[-_TRACEBACK_CHARACTERS:]
    log = ""
    if event["role"] == "trainer":
        with suppress(OSError, LookupError, TypeError, ValueError):
            name = "replica-{replica:d}.{incarnation:d}.procs.{rank:d}.log".format_map(event)
            log = _tail(history.out / "logs" / name)
    return {"traceback": printable(traceback), "log": printable(log.replace("\r\n", "\n"))}


def _line(text: object) -> str:
    return printable(str(text)[:_LINE_CHARACTERS])


def _tail(path: Path) -> str:
    # A link would let a run directory from elsewhere put this user's files into a report.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        return file.read().decode(errors="replace")


def _eval_loss(history: History) -> float | None:
    with suppress(OSError, LookupError, TypeError, ValueError):
        summary = json.loads((history.out / "summary.json").read_bytes())
        # A run that was resumed has the summary of its earlier end.
        is_stale = history.evaluations and history.evaluations[-1][1] > summary["steps"]
        if math.isfinite(loss := float(summary["eval_loss"])) and not is_stale:
            return loss
    return history.evaluations[-1][2] if history.evaluations else None


def state_of(replica: Replica, live: bool) -> str:
    return replica.state if live or replica.state in ("finished", "given up") else "stopped"


def _replica(replica: Replica, now: float, live: bool) -> Json:
    last = replica.lives[-1] if replica.lives else None
    return {
        "number": replica.number,
        "state": state_of(replica, live),
        "incarnation": last.incarnation if last else 0,
        "failures": replica.failures,
        "heals": replica.heals,
        "busy": replica.busy,
        "lane": replica.lane(now)[-_MOST_SPANS:],
    }


def _failure(history: History, number: int, failed: Failed) -> Json:
    event, replica = failed.event, failed.event.get("replica")
    who = event["role"] if replica is None else f"replica {replica}"
    if replica is not None:
        who += f", rank {event.get('rank')}" if event["role"] == "trainer" else "'s supervisor"
    recovery = None
    if replica is not None and failed.life is not None:
        recovery = history.replicas[replica].recovery(failed.life)
    return {
        "number": number,
        "t": failed.at,
        "replica": replica,
        "who": _line(event.get("name") or who),
        "host": _line(event.get("host", "")),
        "cause": _line(event.get("cause", "")),
        "recovery": recovery,
    }


def _tree(history: History, replicas: list[Replica], live: bool) -> list[Json]:
    """Rows with their depth, in the order in which they are shown."""
    up = "running" if live else "ended"

    def row(depth: int, name: str, host: object, pid: object, state: str) -> Json:
        cells = {"name": name, "host": host, "pid": pid, "state": state}
        return {"depth": depth} | {key: _line(value) for key, value in cells.items()}

    def proc(depth: int, name: str, role: str, place: object = None) -> list[Json]:
        if not (event := history.procs.get((role, place))):
            return []
        state = up if event["event"] == "proc_started" else "failed"
        return [row(depth, name, event.get("host", ""), event.get("pid", ""), state)]

    rows = proc(0, "controller", "controller") + proc(1, "Lighthouse", "lighthouse")
    for role, host in history.procs:
        rows += proc(1, "host agent", role, host) if role == "agent" else []
    for replica in replicas:
        rows += proc(1, f"supervisor {replica.number}", "supervisor", replica.number)
        for life in replica.lives[-1:]:
            for rank, (host, pid) in sorted(life.ranks.items()):
                name = f"replica {replica.number}, rank {rank}"
                rows.append(row(2, name, host, pid, state_of(replica, live)))
    return rows
