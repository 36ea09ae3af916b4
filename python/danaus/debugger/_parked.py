"""What the controller knows of one invocation that has hit a breakpoint."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from danaus.actor import context
from danaus.mesh import Point

_LIVENESS_INTERVAL = 0.2


class Stop(NamedTuple):
    """Who is parked, and where."""

    name: str
    point: Point
    host: str
    pid: int
    node: int
    function: str
    line: int


class Parked:
    """Lives on the controller's loop. Its pdb is at a prompt, running, or has ended."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop
        self._output = ""
        self._line: asyncio.Future[str] | None = None
        self._ended = False
        self._changed = asyncio.Event()
        # Only an actor's owner is told of its death.
        node = context().actor_instance._port.node
        self._watch = None if stop.node == node.id else node.watch(stop.node)

    @property
    def gone(self) -> bool:
        return self._ended or bool(self._watch and self._watch.wait(0))

    @property
    def at_prompt(self) -> bool:
        return self._line is not None and not self.gone

    async def ask(self, stop: Stop, output: str) -> str:
        """Waits for the line that pdb reads next."""
        self.stop = stop
        self._output += output
        self._line = asyncio.get_running_loop().create_future()
        self._changed.set()
        return await self._line

    def end(self, output: str) -> None:
        self._output += output
        self._ended = True
        self._changed.set()

    def tell(self, line: str) -> None:
        """Answers the prompt, unless another terminal just has."""
        if self._line is not None and not self._line.done():
            self._line.set_result(line)
        self._line = None

    async def output(self) -> str:
        """Waits for the next prompt or the end, and takes what pdb has printed."""
        while not (self.at_prompt or self.gone):
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LIVENESS_INTERVAL)
        output, self._output = self._output, ""
        return output
