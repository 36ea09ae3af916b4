"""A job's key, and the files that hold it."""

import functools
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from danaus import _link

VARIABLE = "DANAUS_KEY_FILE"


def write_private(path: Path, content: bytes) -> None:
    """Replaces the file at one stroke by one that only this user can read."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


@functools.cache
def _file_in_memory(content: bytes, pid: str) -> str:
    """It is on no disk, and goes with the process, however that ends."""
    descriptor = _link.memory_file("danaus-key")
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, content)
    return f"/proc/{pid}/fd/{descriptor}"


@dataclass(frozen=True)
class Key:
    content: bytes = field(repr=False)

    @classmethod
    def of_program(cls) -> Self:
        """The key that DANAUS_KEY_FILE names, else a new one.

        All the jobs of a program share it, so that their procs can talk to each other.
        """
        if not os.environ.get(VARIABLE):
            os.environ[VARIABLE] = cls(secrets.token_hex(32).encode()).file()
        return cls(Path(_link.key_file()).read_bytes())

    def file(self) -> str:
        """A path that this user's processes on this machine can read while this one lives."""
        return _file_in_memory(self.content, os.readlink("/proc/self"))

    def for_attaching(self) -> str | None:
        """The `key_file` of `attach_to_workers`.

        That is None if this is, or can become, the program's key: a mesh that names no file also
        works on other hosts, where the key has another path.
        """
        if not os.environ.get(VARIABLE):
            os.environ[VARIABLE] = self.file()
        return None if self == self.of_program() else self.file()


def environment_without_key() -> dict[str, str]:
    """For a process that may outlive this one, and so the file that the variable names."""
    environment = dict(os.environ)
    if environment.get(VARIABLE, "").startswith("/proc/"):
        del environment[VARIABLE]
    return environment
