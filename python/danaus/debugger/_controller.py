"""The actor, in the client's process, that stands between parked actors and terminals."""

import asyncio
import linecache
import socket
import sys

from danaus.actor import Actor, concurrent_endpoint, endpoint
from danaus.debugger import _socket
from danaus.debugger._console import Console
from danaus.debugger._parked import Parked, Stop


async def _read_lines(reader: asyncio.StreamReader, typed: asyncio.Queue[str]) -> None:
    while line := await reader.readline():
        await typed.put(line.decode(errors="replace").rstrip("\n"))


class DebugController(Actor):
    def __init__(self) -> None:
        self._sessions: dict[str, Parked] = {}
        self._listener, self._port = _socket.listen(_socket.configured_port())
        self._server: asyncio.Task[None] | None = None

    @concurrent_endpoint
    async def read_line(self, session: str, stop: Stop, output: str) -> str:
        """Takes what a pdb has printed, and answers with the line that it is to run next."""
        if session not in self._sessions:
            self._forget_the_dead()
            self._sessions[session] = Parked(stop)
            print(
                f"danaus: {stop.name} {stop.point.rank} is parked in {stop.function}, "
                f"line {stop.line}; run `danaus debug --port {self._port}`",
                file=sys.stderr,
                flush=True,
            )
            self._server = self._server or asyncio.create_task(self._serve())
        return await self._sessions[session].ask(stop, output)

    @endpoint
    async def end(self, session: str, output: str) -> None:
        if parked := self._sessions.pop(session, None):
            parked.end(output)

    @endpoint
    async def source(self, filename: str) -> list[str]:
        """The lines of a file, or of a notebook's cell, that only the client has."""
        return linecache.getlines(filename)

    def _forget_the_dead(self) -> None:
        for session in [key for key, parked in self._sessions.items() if parked.gone]:
            del self._sessions[session]

    async def _serve(self) -> None:
        self._listener.setblocking(False)
        with self._listener:
            async with asyncio.TaskGroup() as terminals:
                while True:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                    if _socket.is_same_user(connection):
                        terminals.create_task(self._talk(connection))
                    else:
                        connection.close()

    async def _talk(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        typed: asyncio.Queue[str] = asyncio.Queue(1)
        tasks = [
            asyncio.create_task(_read_lines(reader, typed)),
            asyncio.create_task(Console(self._sessions, typed, writer).run()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            writer.close()
            # A terminal that breaks off or sends nonsense loses only its own connection.
            await asyncio.gather(*tasks, return_exceptions=True)
