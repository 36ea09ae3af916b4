"""Questioning the nodes of one program."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from danaus import _actor
from danaus._ps import agent, procfs

_REPORT_VERSION = 1
_POLL_SECONDS = 0.01

Report = dict[str, Any]


@dataclass(frozen=True)
class Program:
    controller_pid: int
    gateway: int  # the controller's node, or 0 if it did not answer
    processes: list[agent.Process]  # of this machine's agent
    reports: dict[int, Report]  # by node, from those that answered

    def adopted(self) -> dict[int, Report]:
        """By node, what their owners say of all procs."""
        procs = (proc for report in self.reports.values() for proc in report["procs"])
        return {int(proc["node"], 16): proc for proc in procs}

    def far_gateway(self, report: Report) -> int:
        """0 for a node whose traffic the controller carries, which is on this machine."""
        gateway = int(report.get("gateway", "0"), 16)
        return gateway if self.gateway and gateway != self.gateway else 0


@contextmanager
def visiting(gateway: int) -> Iterator[_actor.Node]:
    """A node that reaches other hosts through `gateway`, unless that is 0."""
    node = _actor.Node("danaus ps", 0, -1, gateway, gateway)
    try:
        yield node
    finally:
        node.close(0)


def _report_of(call: _actor.Call, deadline: float) -> Report | None:
    while not call.wait(max(0.0, deadline - time.monotonic())):
        if time.monotonic() >= deadline:
            return None
    reply = call.reply(0) if call.arrived else None
    report = json.loads(reply.part(0).decode(errors="replace")) if reply else None
    return report if report and report["version"] == _REPORT_VERSION else None


def _inspect(node: _actor.Node, targets: Iterable[int], timeout: float) -> dict[int, Report]:
    deadline = time.monotonic() + timeout
    calls = {target: node.inspect(target) for target in targets}
    return {
        target: report for target, call in calls.items() if (report := _report_of(call, deadline))
    }


def _inspect_controller(pid: int, candidates: set[int], timeout: float) -> Report | None:
    """It listens under the names of other nodes too, which may never answer."""
    deadline = time.monotonic() + timeout
    with visiting(0) as node:
        calls = [node.inspect(target) for target in candidates if not procfs.is_frozen(pid)]
        while calls and time.monotonic() < deadline:
            for call in [call for call in calls if call.wait(_POLL_SECONDS)]:
                calls.remove(call)
                if (report := _report_of(call, deadline)) and report["pid"] == pid:
                    return report
    return None


def survey(controller_pid: int, listeners: procfs.Listeners, timeout: float) -> Program:
    processes = [
        process
        for address in listeners.agents_of(controller_pid)
        for process in agent.list_processes(address, timeout)
    ]
    controller = _inspect_controller(controller_pid, listeners.nodes_in(controller_pid), timeout)
    gateway = int(controller["node"], 16) if controller else 0
    program = Program(
        controller_pid, gateway, processes, {gateway: controller} if controller else {}
    )
    known = {process.node for process in processes}
    awake = {p.node for p in processes if p.node and p.pid and not procfs.is_frozen(p.pid)}
    with visiting(gateway) as node:
        # Procs on workers are known only to their owners, so each answer may lead to more.
        while more := awake | (program.adopted().keys() - known):
            program.reports.update(_inspect(node, more, timeout))
            known, awake = known | more, set()
    return program
