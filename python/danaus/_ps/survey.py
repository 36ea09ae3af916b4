"""Questioning the nodes of one program."""

import json
import time
from dataclasses import dataclass
from typing import Any

from danaus import _actor
from danaus._ps import agent, procfs

_REPORT_VERSION = 1

Report = dict[str, Any]


@dataclass(frozen=True)
class Program:
    controller_pid: int
    processes: list[agent.Process]
    reports: dict[int, Report]  # by node, from those that answered


def _report_of(call: _actor.Call, deadline: float) -> Report | None:
    while not call.wait(max(0.0, deadline - time.monotonic())):
        if time.monotonic() >= deadline:
            return None
    reply = call.reply(0) if call.arrived else None
    report = json.loads(reply.part(0).decode(errors="replace")) if reply else None
    return report if report and report["version"] == _REPORT_VERSION else None


def survey(controller_pid: int, listeners: procfs.Listeners, timeout: float) -> Program:
    processes = [
        process
        for address in listeners.agents_of(controller_pid)
        for process in agent.list_processes(address, timeout)
    ]
    pids = dict.fromkeys(listeners.nodes_in(controller_pid), controller_pid)
    pids |= {process.node: process.pid for process in processes if process.node}
    node = _actor.Node("danaus ps")
    try:
        deadline = time.monotonic() + timeout
        calls = {
            target: node.inspect(target)
            for target, pid in pids.items()
            if pid and not procfs.is_frozen(pid)
        }
        reports = {target: _report_of(call, deadline) for target, call in calls.items()}
    finally:
        node.close(0)
    answered = {target: report for target, report in reports.items() if report}
    return Program(controller_pid, processes, answered)
