"""A dashboard beside a run, in a process of its own, so that it can neither slow nor harm it."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

from danaus.dashboard.access import TOKEN_VARIABLE, Access
from danaus.dashboard.history import History
from danaus.replicas.views import say

_POLL_SECONDS = 0.2


def start(out: Path, access: Access, is_program: bool = False) -> subprocess.Popen[bytes]:
    """It ends soon after this process does."""
    (out / "events.jsonl").touch()
    listener = access.listener.fileno()
    arguments = (out, listener, os.getpid(), int(is_program))
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {TOKEN_VARIABLE: access.token},
        pass_fds=[listener],
        start_new_session=True,
    )
    say(f"Dashboard: {access.url}")
    access.listener.close()
    return process


async def _end_of(parent: int) -> None:
    while os.getppid() == parent:
        await asyncio.sleep(_POLL_SECONDS)


def _main(out: str, listener: str, parent: str, is_program: str) -> None:
    from danaus.dashboard.server import serve

    access = Access(socket.socket(fileno=int(listener)), os.environ[TOKEN_VARIABLE])
    program = int(parent) if int(is_program) else None
    asyncio.run(serve(History(Path(out)), access, _end_of(int(parent)), program))


if __name__ == "__main__":
    _main(*sys.argv[1:])
