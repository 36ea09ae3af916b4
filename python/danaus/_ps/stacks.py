"""Reading the Python stacks of processes that called `danaus.actor._stacks.install`."""

import contextlib
import os
import re
import textwrap
import time
from collections import defaultdict
from typing import BinaryIO

from danaus._ps import procfs
from danaus._ps.survey import Program
from danaus._ps.tree import in_natural_order
from danaus.actor._stacks import FILE_NAME, SIGNAL

_POLL_SECONDS = 0.05
_THREAD_HEADING = re.compile(r"^(?:Current thread|Thread) 0x\w+", re.MULTILINE)


def _has_signal(pid: int, mask: str) -> bool:
    return bool(int(procfs.status(pid).get(mask, "0"), 16) >> (SIGNAL - 1) & 1)


def _request(pid: int, files: contextlib.ExitStack) -> BinaryIO | str:
    """The file in which the stacks will appear, or why they will not."""
    link = procfs.descriptors(pid).get(f"/memfd:{FILE_NAME}-{pid} (deleted)")
    if link is None or not _has_signal(pid, "SigCgt"):
        return "It runs no Python actors."
    if procfs.is_frozen(pid):
        return "It is frozen."
    try:
        file = files.enter_context(link.open("rb", buffering=0))
        file.seek(0, os.SEEK_END)
        os.kill(pid, SIGNAL)
    except OSError as error:
        return f"It cannot be asked: {error.strerror}."
    return file


def _collect(pids: list[int], timeout: float) -> dict[int, str]:
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as files:
        requests = {pid: _request(pid, files) for pid in pids}
        texts = {pid: text if isinstance(text, str) else "" for pid, text in requests.items()}
        pending = {pid: file for pid, file in requests.items() if not isinstance(file, str)}
        while pending and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for pid, file in list(pending.items()):
                # The signal is blocked for as long as its handler writes.
                has_finished = texts[pid] and not _has_signal(pid, "SigBlk")
                more = file.read().decode(errors="replace")
                texts[pid] += more
                if has_finished and not more:
                    del pending[pid]
    return {pid: text or "It did not answer." for pid, text in texts.items()}


def draw(program: Program, timeout: float) -> str:
    """Processes with the same stacks are shown together, so that the odd one stands out."""
    procs = [process for process in program.processes if process.node and process.pid]
    procs.sort(key=lambda process: in_natural_order(process.name))
    names = {program.controller_pid: "<root>"} | {proc.pid: proc.name for proc in procs}
    sharers = defaultdict(list)
    for pid, text in _collect(list(names), timeout).items():
        sharers[_THREAD_HEADING.sub("Thread", text).strip()].append(f"{names[pid]} (pid {pid})")
    return "\n\n".join(
        f"Stacks of {', '.join(who)}:\n{textwrap.indent(text, '  ')}"
        for text, who in sharers.items()
    )
