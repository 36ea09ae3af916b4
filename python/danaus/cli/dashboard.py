"""`danaus dashboard`."""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import typer


def command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run, live or over.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback; 0 for any.")] = 0,
) -> None:
    """Serve a run's dashboard and its metrics, until Ctrl-C."""
    from danaus.dashboard.access import Access
    from danaus.dashboard.history import History
    from danaus.replicas.views import say

    history, access = History(directory), Access.open(port)

    async def until_told() -> None:
        told = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, told.set)
        await told.wait()

    from danaus.dashboard.server import serve

    say(f"Dashboard: {access.url}")
    asyncio.run(serve(history, access, until_told()))
