"""The flags by which a run is watched from outside."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from danaus import _failure_log
from danaus.errors import UsageError

if TYPE_CHECKING:
    from danaus.dashboard.access import Access

_PANEL = "Watching"

Dashboard = Annotated[
    bool,
    typer.Option("--dashboard", help="Serve a dashboard on loopback.", rich_help_panel=_PANEL),
]
DashboardPort = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="The same, on this port.", rich_help_panel=_PANEL),
]
TensorBoard = Annotated[
    bool,
    typer.Option("--tensorboard", help="Write TensorBoard's files.", rich_help_panel=_PANEL),
]


def access(dashboard: bool, port: int | None) -> "Access | None":
    """Listens at once, so that a port in use is found before anything has started."""
    if not dashboard and port is None:
        return None
    from danaus.dashboard.access import Access

    return Access.open(port or 0)


@contextlib.contextmanager
def serving(out: Path, access: "Access | None") -> Iterator[None]:
    with contextlib.ExitStack() as held:
        if access:
            from danaus.dashboard import beside

            held.callback(held.enter_context(beside.start(out, access)).kill)
        yield


def watch_program(access: "Access") -> None:
    """Gives the program that this process becomes a run directory, for its failures."""
    from danaus.dashboard import beside
    from danaus.replicas import journal
    from danaus.train.preparation import new_directory

    out = new_directory().absolute()
    began = {"t": time.time(), "event": "proc_started", "role": "controller", "pid": os.getpid()}
    began |= {"host": os.uname().nodename, "format": journal.FORMAT}
    try:
        out.mkdir(parents=True)
        (out / "events.jsonl").write_text(json.dumps(began) + "\n")
    except OSError as error:
        raise UsageError(f"--dashboard cannot make {out}: {error.strerror}") from None
    os.environ[_failure_log.VARIABLE] = str(out / "events.jsonl")
    beside.start(out, access, is_program=True)
