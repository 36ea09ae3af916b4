"""`danaus worker`"""

import contextlib
import warnings
from pathlib import Path
from typing import Annotated

import typer

from danaus.errors import DanausError, UsageError


def _announce(address: str) -> None:
    with contextlib.suppress(OSError):
        print(address, flush=True)


def command(
    listen: Annotated[
        str, typer.Option(help="tcp://HOST:PORT or ipc://PATH. Port 0 picks one.")
    ] = "tcp://0.0.0.0:26600",
    key_file: Annotated[
        Path | None, typer.Option(help="The key that clients need. Default: DANAUS_KEY_FILE.")
    ] = None,
    grace: Annotated[
        str | None,
        typer.Option(help="How long procs may run on after SIGTERM or SIGUSR1. Default: 30s."),
    ] = None,
    trust_all_connections: Annotated[
        bool, typer.Option("--trust-all-connections", help="Run code for anyone who can connect.")
    ] = False,
) -> int:
    """Serve this machine as a host, and print the address to attach to."""
    from danaus import _durations, _settings
    from danaus.actor import _addresses, _serving

    if trust_all_connections and key_file:
        raise UsageError("give either --key-file or --trust-all-connections, not both")
    try:
        grace_ns = _durations.parse(_settings.value("preemption_grace") if grace is None else grace)
    except ValueError as error:
        raise UsageError(f"--grace: {error}") from None
    trust = _addresses.Trust(trust_all_connections, str(key_file.absolute()) if key_file else None)
    warnings.formatwarning = lambda message, *_, **__: f"danaus: warning: {message}\n"
    try:
        if trust.everyone and _addresses.is_tcp(listen):
            _addresses.trust_everyone()
        _serving.serve(listen, trust, min(grace_ns / _durations.SECOND, 1e9), _announce)
    except (ValueError, OSError, NotImplementedError, DanausError) as error:
        raise UsageError(str(error)) from None
    return 0
