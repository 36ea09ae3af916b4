"""What a run shows: a live view on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import time
from collections import deque
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from danaus._text import printable
from danaus.replicas.job import Event, Job
from danaus.replicas.progress import Progress

_COLOURS = {"training": "green", "finished": "blue", "given up": "red"}
_MOST_REPLICA_ROWS = 16


def sentence(event: Event) -> str | None:
    """The event in words, if a person watching would care."""
    match event:
        case {"event": "quorum", "quorum_id": number, "replicas": replicas}:
            return f"quorum {number}: replicas {_listed(replicas)}"
        case {"event": "fault_injected", "kind": kind, "replica": replica}:
            return f"injected {kind}" + ("" if replica is None else f" into replica {replica}")
        case {"event": "proc_failed", "role": "trainer", "replica": replica, "rank": rank}:
            return f"replica {replica} failed in rank {rank}: {event['cause']}"
        case {"event": "proc_failed", "role": "actor", "name": name, "cause": cause}:
            return f"{name} failed: {cause}"
        case {"event": "proc_failed", "role": "agent", "host": host, "cause": cause}:
            return f"the agent of {host} failed: {cause}"
        case {"event": "host_lost" | "host_retired" as what, "host": host, "address": address}:
            return f"{what.removeprefix('host_')} the host {host} ({address}): {event['cause']}"
        case {"event": "host_preempted", "host": host, "address": address, "cause": cause}:
            return f"the host {host} ({address}) is being taken away: {cause}"
        case {"event": "replica_left", "replica": replica}:
            return f"replica {replica} left its host"
        case {"event": "replica_waiting", "replica": replica}:
            return f"replica {replica} waits for a host"
        case {"event": "replica_moved", "replica": replica, "hosts": hosts}:
            return f"replica {replica} moves to {', '.join(hosts)}"
        case {"event": "proc_failed", "role": role, "cause": cause}:
            return f"a {role} failed: {cause}"
        case {"event": "heal", "replica": replica, "donors": donors, "step": step}:
            size = f"{event['bytes'] / 1e6:.1f} MB in {event['seconds']:.2f} s"
            rate = event["bytes"] / 1e6 / max(event["seconds"], 1e-6)
            size += f" ({rate:,.0f} MB/s over {event['transport']})"
            return f"replica {replica} healed at step {step} from {_listed(donors)}: {size}"
        case {"event": "eval", "step": step, "eval_loss": float(loss)}:
            return f"loss on held-out data at step {step}: {loss:.4f}"
        case {"event": "checkpoint", "step": step, "path": path}:
            return f"saved step {step} to {path}"
        case {"event": "checkpoint_failed", "step": step, "cause": cause}:
            return f"could not save step {step}: {cause}"
        case {"event": "checkpoint_damaged" | "warning", "cause": cause}:
            return str(cause)
        case {"event": "nonfinite", "replica": replica, "microbatch": microbatch}:
            return f"refused a non-finite gradient from replica {replica}, microbatch {microbatch}"
        case {"event": "rollback", "step": step, "cause": cause}:
            return f"went back to step {step}: {cause}"
        case {"event": "resumed", "step": step}:
            return f"going on from step {step}"
        case {"event": "given_up", "replica": replica, "cause": cause}:
            return f"GAVE UP on replica {replica}: {cause}"
        case {"event": "stopping", "signal": name}:
            return f"stopping for {name}; send it again to stop at once"
    return None


def say(text: str) -> None:
    _write_line(sys.stdout, text)


def complain(text: str) -> None:
    _write_line(sys.stderr, f"danaus: {text}")


def _write_line(stream: TextIO | None, text: str) -> None:
    """Writes if it can: a reader that has gone away is no reason to stop training."""
    if stream is None:
        return
    # What the stream's own buffer could not write would fail again at exit, with status 120.
    with contextlib.suppress(OSError), open(stream.fileno(), "wb", closefd=False) as file:
        file.write(f"{printable(text)}\n".encode(stream.encoding, "replace"))


def _listed(replicas: list[int]) -> str:
    return ", ".join(map(str, replicas))


def _headline(job: Job, progress: Progress) -> str:
    parts = [f"step {progress.step}" + (f"/{job.steps}" if job.steps else "")]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4f}")
    if rate := progress.tokens_per_second:
        parts.append(f"{rate:,.0f} tokens/s")
    well = sum(state in ("training", "finished") for state in progress.states)
    parts.append(f"{well}/{job.replicas} replicas")
    return "  ".join(parts)


class PlainView:
    _SECONDS_BETWEEN_STEPS = 2.0

    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._next_line = 0.0
        say(job.title)

    def show(self, event: Event) -> None:
        if text := sentence(event):
            say(text)
        elif event["event"] == "commit" and (
            time.monotonic() >= self._next_line or event["step"] == self._job.steps
        ):
            self._next_line = time.monotonic() + self._SECONDS_BETWEEN_STEPS
            say(_headline(self._job, self._progress))

    def refresh(self) -> None:
        """Lines are written as things happen."""

    def close(self) -> None:
        """There is nothing to restore."""


class LiveView:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._began = time.time()
        self._latest: deque[str] = deque(maxlen=6)
        self._live = Live(
            console=Console(), auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._live.start()

    def show(self, event: Event) -> None:
        if event["event"] != "quorum" and (text := sentence(event)):
            line = printable(f"{event['t'] - self._began:7.1f} s  {text}")
            self._latest.append(line)
            if event["event"] in ("given_up", "rollback", "checkpoint_failed", "warning"):
                # These stay on the screen, above the view.
                with contextlib.suppress(OSError):
                    self._live.console.print(Text(line, style="bold red"))

    def refresh(self) -> None:
        job, progress = self._job, self._progress
        headline = Table.grid(padding=(0, 2))
        bar = ProgressBar(total=job.steps, completed=progress.step, width=20)
        headline.add_row(bar, Text(_headline(job, progress)))
        latest = (Text(line, no_wrap=True, overflow="ellipsis") for line in self._latest)
        title = Text(printable(job.title), style="bold")
        with contextlib.suppress(OSError):
            self._live.update(Group(title, headline, self._replicas(), *latest), refresh=True)

    def close(self) -> None:
        self.refresh()
        with contextlib.suppress(OSError):
            self._live.stop()

    def _replicas(self) -> Table:
        states = self._progress.states
        troubled_first = sorted(range(len(states)), key=lambda r: states[r] == "training")
        table = Table("replica", "state", "restarts", box=None)
        for replica in sorted(troubled_first[:_MOST_REPLICA_ROWS]):
            state = Text(f"{states[replica]:10}", style=_COLOURS.get(states[replica], "yellow"))
            table.add_row(str(replica), state, str(self._progress.restarts[replica]))
        return table


def open_view(job: Job, progress: Progress) -> PlainView | LiveView:
    on_terminal = sys.stdout and sys.stdout.isatty() and not Console().is_dumb_terminal
    return LiveView(job, progress) if on_terminal else PlainView(job, progress)
