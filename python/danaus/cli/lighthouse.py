"""`danaus lighthouse`"""

import contextlib
import json
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from danaus._quorum import Lighthouse
from danaus.errors import DanausError, UsageError


def _flag(name: str, help: str, **options: Any) -> Any:
    """Also takes torchft's spelling, with underscores."""
    return typer.Option(f"--{name}", f"--{name.replace('-', '_')}", help=help, **options)


def command(
    min_replicas: Annotated[int, _flag("min-replicas", "No step commits with fewer.", min=1)],
    bind: Annotated[str, typer.Option(help="Where to listen; port 0 picks one.")] = (
        "127.0.0.1:29510"
    ),
    join_timeout_ms: Annotated[
        int, _flag("join-timeout-ms", "How long the first quorum waits for stragglers.", min=0)
    ] = 60_000,
    heartbeat_timeout_ms: Annotated[
        int, _flag("heartbeat-timeout-ms", "How long a replica may be silent.", min=1)
    ] = 5000,
    hang_timeout_ms: Annotated[
        int | None,
        _flag("hang-timeout-ms", "How long it may make no progress; else from step times.", min=1),
    ] = None,
    state_file: Annotated[
        Path | None, _flag("state-file", "Lets a restart take over the run with no step lost.")
    ] = None,
    commits: Annotated[bool, typer.Option("--commits", help="Print each commit too.")] = False,
    quorum_tick_ms: Annotated[int, _flag("quorum-tick-ms", "No effect.", hidden=True)] = 100,
) -> int:
    """Decide quorums and commits for replicas started by hand, printing events as JSON lines."""
    try:
        lighthouse = Lighthouse(
            bind,
            state_file=None if state_file is None else str(state_file),
            min_replicas=min_replicas,
            join_timeout=join_timeout_ms / 1000,
            heartbeat_timeout=heartbeat_timeout_ms / 1000,
            hang_timeout=None if hang_timeout_ms is None else hang_timeout_ms / 1000,
        )
    except (ValueError, OSError, DanausError) as error:
        raise UsageError(str(error)) from error

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.closing(lighthouse), contextlib.suppress(KeyboardInterrupt):
        _print({"event": "listening", "address": f"http://{lighthouse.address}"})
        number = 0
        while True:
            for event in lighthouse.events(number):
                number = event["number"]
                if commits or event["event"] != "commit":
                    _print(event)
    return 0


def _print(event: dict[str, Any]) -> None:
    # The run must not end because the reader of its log has.
    with contextlib.suppress(OSError):
        print(json.dumps(event), flush=True)
