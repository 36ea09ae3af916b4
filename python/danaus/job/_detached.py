"""Processes that outlive the one that starts them, and that another may have to end."""

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from danaus.job._waiting import JobError, settles

_END_SECONDS = 10


def _place() -> str:
    """Where process ids mean the same."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")


@dataclass(frozen=True)
class _Stat:
    parent: int
    born: int
    is_dead: bool


def _stat(pid: int) -> _Stat | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    # A dying process shows as a zombie while its other threads still hold its sockets.
    return _Stat(int(fields[1]), int(fields[19]), fields[0] in b"ZX" and int(fields[17]) <= 1)


@dataclass(frozen=True)
class Detached:
    """Its time of birth tells it from a later process with the same id."""

    pid: int
    born: int
    place: str

    @classmethod
    def start(
        cls, command: Sequence[str], env: Mapping[str, str], output: int, keep: int | None = None
    ) -> Self:
        """It has a session of its own, no input, and the descriptor `keep` as number 3."""
        actions = [
            (os.POSIX_SPAWN_DUP2, output, 1),
            (os.POSIX_SPAWN_DUP2, output, 2),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            *([] if keep is None else [(os.POSIX_SPAWN_DUP2, keep, 3)]),
        ]
        try:
            pid = os.posix_spawnp(command[0], list(command), env, file_actions=actions, setsid=True)
        except OSError as error:
            raise JobError(f"cannot run {command[0]}: {error.strerror}") from None
        return cls.of(pid)

    @classmethod
    def of(cls, child: int) -> Self:
        stat = _stat(child)
        return cls(child, stat.born if stat else 0, _place())

    @property
    def is_here(self) -> bool:
        return self.place == _place()

    def is_alive(self) -> bool:
        stat = _stat(self.pid) if self.is_here else None
        if stat is None or stat.born != self.born:
            return False
        if stat.is_dead:
            with suppress(ChildProcessError):
                os.waitpid(self.pid, os.WNOHANG)
        return not stat.is_dead

    def _family(self) -> Iterator["Detached"]:
        stats = {int(name): _stat(int(name)) for name in os.listdir("/proc") if name.isdigit()}
        members = [self.pid]
        for member in members:
            for pid, stat in stats.items():
                if stat and stat.parent == member:
                    members.append(pid)
                    yield Detached(pid, stat.born, self.place)

    def kill(self) -> None:
        """Kills it, and waits for the processes that end with it."""
        if self.is_alive():
            family = [self, *self._family()]
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            settles(lambda: not any(member.is_alive() for member in family), _END_SECONDS)
