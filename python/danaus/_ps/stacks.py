"""Reading the Python stacks of processes that called `danaus.actor._stacks.install`."""

import contextlib
import os
import re
import textwrap
import time
from collections import defaultdict
from typing import BinaryIO

from danaus._actor import ROOT_PORT, Route
from danaus._ps import procfs
from danaus._ps.survey import Program, visiting
from danaus._ps.tree import in_natural_order
from danaus.actor._stacks import FILE_NAME, SIGNAL

_POLL_SECONDS = 0.05
_THREAD_HEADING = re.compile(r"^(?:Current thread|Thread) 0x\w+", re.MULTILINE)

# By gateway, which is 0 for this machine, and pid.
_Texts = dict[tuple[int, int], str]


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


def _ask_workers(program: Program, pids: dict[int, list[int]], timeout: float) -> _Texts:
    """Only a process on their own machine can read those procs' stacks."""
    texts: _Texts = {}
    with visiting(program.gateway) as node:
        calls = {
            gateway: Route((gateway,), ROOT_PORT).call(node.root, (_collect, (there, timeout)))
            for gateway, there in pids.items()
        }
        deadline = time.monotonic() + 2 * timeout
        for gateway, call in calls.items():
            while not call.wait(_POLL_SECONDS) and time.monotonic() < deadline:
                pass
            (found,) = call.values() or [dict.fromkeys(pids[gateway], "Its worker did not answer.")]
            texts |= {(gateway, pid): text for pid, text in found.items()}
    return texts


def _names(program: Program) -> _Texts:
    procs = {(0, each.pid): (each.name, "") for each in program.processes if each.node and each.pid}
    for node in program.adopted().keys() & program.reports.keys():
        report = program.reports[node]
        gateway = program.far_gateway(report)
        procs[gateway, report["pid"]] = (report["name"], f" on {report['host']}" if gateway else "")
    ordered = sorted(procs.items(), key=lambda item: in_natural_order(item[1][0]))
    everyone = [((0, program.controller_pid), ("<root>", "")), *ordered]
    return {key: f"{name} (pid {key[1]}{where})" for key, (name, where) in everyone}


def draw(program: Program, timeout: float) -> str:
    """Processes with the same stacks are shown together, so that the odd one stands out."""
    names = _names(program)
    pids = defaultdict(list)
    for gateway, pid in names:
        pids[gateway].append(pid)
    texts = {(0, pid): text for pid, text in _collect(pids.pop(0), timeout).items()}
    if pids:
        texts |= _ask_workers(program, pids, timeout)
    sharers = defaultdict(list)
    for key, name in names.items():
        sharers[_THREAD_HEADING.sub("Thread", texts[key]).strip()].append(name)
    return "\n\n".join(
        f"Stacks of {', '.join(who)}:\n{textwrap.indent(text, '  ')}"
        for text, who in sharers.items()
    )
