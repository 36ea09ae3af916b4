"""The commands of one terminal."""

import asyncio
import json
import re
from collections.abc import Mapping

from danaus.debugger import _ranks
from danaus.debugger._parked import Parked

HELP = """\
list, l                        Show the actors that are parked at a breakpoint.
attach NAME RANK, a            Talk to one actor's pdb, until `detach` or the end of the endpoint.
cast NAME ranks(SPEC) COMMAND  Run one pdb command in many. SPEC: 3, 0,1, 2:7:2 or host=2:4, gpu=1.
continue, c                    Clear the breakpoints set at a prompt, and resume every actor.
help, h                        Show this.
quit, q                        Disconnect. Parked actors stay parked.
"""

# What `continue` sends: a command that `_session` adds to pdb.
RELEASE = "release"
_RESUMING = ("c", "cont", "continue", RELEASE)


class Console:
    """Runs until `quit`. Its caller cancels it when the terminal goes away."""

    def __init__(
        self, sessions: Mapping[str, Parked], typed: asyncio.Queue[str], out: asyncio.StreamWriter
    ) -> None:
        self._sessions = sessions
        self._typed = typed
        self._out = out

    async def _send(self, **message: str) -> None:
        self._out.write(json.dumps(message).encode() + b"\n")
        await self._out.drain()

    async def _ask(self, prompt: str) -> str:
        await self._send(prompt=prompt)
        return await self._typed.get()

    def _parked(self) -> list[Parked]:
        parked = [session for session in self._sessions.values() if session.at_prompt]
        return sorted(parked, key=lambda session: (session.stop.name, session.stop.point.rank))

    async def run(self) -> None:
        await self._send(text=self._table() + "Type `help` for the commands.\n")
        while (line := (await self._ask("danaus> ")).strip()) not in ("quit", "q"):
            try:
                await self._obey(line)
            except ValueError as error:
                await self._send(text=f"{error}\n")

    async def _obey(self, line: str) -> None:
        match line.split():
            case []:
                pass
            case ["list" | "l"]:
                await self._send(text=self._table())
            case ["help" | "h"]:
                await self._send(text=HELP)
            case ["continue" | "c"]:
                for session in self._parked():
                    session.tell(RELEASE)
            case ["attach" | "a", name, rank] if rank.isdecimal():
                await self._attach(self._select(name, rank)[0])
            case _ if cast := re.fullmatch(
                r"cast\s+(\S+)\s+ranks\(((?:[^()]|\([^()]*\))*)\)\s*(\S.*)", line
            ):
                await self._cast(self._select(cast[1], cast[2]), cast[3])
            case _:
                raise ValueError(f"{line!r} is not a command. These are:\n{HELP.rstrip()}")

    def _table(self) -> str:
        rows = [
            (name, str(point.rank), str(point), host, function, str(line))
            for name, point, host, _, _, function, line in (s.stop for s in self._parked())
        ]
        if not rows:
            return "No actor is parked.\n"
        rows.insert(0, ("Actor", "Rank", "Coordinates", "Host", "Function", "Line"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)

    def _select(self, name: str, spec: str) -> list[Parked]:
        selects = _ranks.parse(spec)
        chosen = [s for s in self._parked() if s.stop.name == name and selects(s.stop.point)]
        if not chosen:
            raise ValueError(f"No actor {name!r} is parked at {spec}.")
        return chosen

    async def _attach(self, session: Parked) -> None:
        label = f"{session.stop.name} {session.stop.point.rank}"
        while True:
            await self._send(text=await session.output())
            if session.gone:
                await self._send(text=f"The endpoint of {label} has ended.\n")
                return
            line = await self._ask(f"({label}) ")
            if line.strip() == "detach":
                return
            session.tell(line)

    async def _cast(self, sessions: list[Parked], command: str) -> None:
        for session in sessions:
            await session.output()
        # All get the command before any is waited for: they may be about to meet in a collective.
        for session in sessions:
            session.tell(command)
        if command in _RESUMING:
            return
        for session in sessions:
            lines = (await session.output()).splitlines()
            label = f"[{session.stop.name} {session.stop.point.rank}]"
            await self._send(text="".join(f"{label} {line}\n" for line in lines))
