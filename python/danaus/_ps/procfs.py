"""Finding programs through /proc, which disturbs nobody."""

import contextlib
import os
from pathlib import Path

_NODE_PREFIX = "@danaus/node/"
_AGENT_NAME = "danaus-agent"
_LISTENING = 0x10000
# The kernel may skip a line of the table when a socket closes between two of its pages.
_TABLE_READS = 3


def status(pid: int) -> dict[str, str]:
    """The fields of the process's status, or none if it is gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_frozen(pid: int) -> bool:
    return status(pid).get("State", "").startswith(("T", "t"))


def command_line(pid: int) -> str:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
    except OSError:
        return ""
    return " ".join(words.replace("\0", " ").split())


def descriptors(pid: int) -> dict[str, Path]:
    """The process's open files, by what their links in /proc say."""
    found = {}
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found[os.readlink(link)] = link
    return found


def _parent(pid: int) -> int:
    return int(status(pid).get("PPid", 0))


def controller_of(pid: int) -> int:
    """The controller of the program that this controller, agent or proc belongs to."""
    for candidate in (pid, _parent(pid)):
        if status(candidate).get("Name") == _AGENT_NAME:
            return _parent(candidate)
    return pid


class Listeners:
    """Danaus's listening sockets at one moment."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        for _ in range(_TABLE_READS):
            for line in Path("/proc/net/unix").read_text(errors="replace").splitlines():
                fields = line.split()
                is_ours = len(fields) == 8 and fields[7].startswith("@danaus/")
                if is_ours and int(fields[3], 16) & _LISTENING:
                    self._names[f"socket:[{fields[6]}]"] = fields[7]

    def nodes_in(self, pid: int) -> set[int]:
        """Its own node, and for a moment those of the procs that it is spawning."""
        names = (self._names.get(target, "") for target in descriptors(pid))
        return {
            int(name.removeprefix(_NODE_PREFIX), 16)
            for name in names
            if name.startswith(_NODE_PREFIX)
        }

    def agents_of(self, controller: int) -> list[str]:
        prefix = f"@danaus/agent/{controller}-"
        return [name for name in self._names.values() if name.startswith(prefix)]

    def controllers(self) -> list[int]:
        """This user's. A child that one has forked holds the same socket, and is left out."""
        pids = sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit())
        ours = [
            pid for pid in pids if status(pid).get("Uid", "").split()[1:2] == [f"{os.geteuid()}"]
        ]
        nodes = {pid: self.nodes_in(pid) for pid in ours}
        return [
            pid
            for pid in ours
            if nodes[pid] - nodes.get(_parent(pid), set()) and controller_of(pid) == pid
        ]
