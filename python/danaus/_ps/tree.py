"""Drawing a program as its supervision tree."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from danaus._actor import ROOT_PORT
from danaus._ps import procfs
from danaus._ps.survey import Program, Report

_HEADINGS = ("NAME", "PID", "STATE", "ENDPOINT", "QUEUED")

_Address = tuple[int, int]


@dataclass
class _Row:
    name: str
    pid: int
    state: str
    endpoint: str = ""
    queued: int | None = None
    host: str = ""  # unless it is this machine
    children: list["_Row"] = field(default_factory=list)


def in_natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _silent_row(name: str, pid: int, remark: str) -> _Row:
    return _Row(name, pid, "frozen" if procfs.is_frozen(pid) else remark or "not answering")


def _actor_row(report: Report, actor: Report, program: Program) -> _Row:
    host = report["host"] if program.far_gateway(report) else ""
    if int(actor["port"], 16) != ROOT_PORT:
        name = f"{actor['name']}[{actor['rank']}]"
    else:
        is_root = report["pid"] == program.controller_pid and not host
        name = "<root>" if is_root else f"proc {report['name']}"
    return _Row(name, report["pid"], actor["state"], actor["activity"] or "", actor["queued"], host)


def _build(program: Program) -> _Row:
    rows: dict[_Address, _Row] = {}
    owners: dict[_Address, _Address] = {}
    for node, report in program.reports.items():
        for actor in report["actors"]:
            address = (node, int(actor["port"], 16))
            rows[address] = _actor_row(report, actor, program)
            if address[1] != ROOT_PORT:
                owners[address] = (int(actor["owner_node"], 16), int(actor["owner_port"], 16))
        for proc in report["procs"]:
            owners[int(proc["node"], 16), ROOT_PORT] = (node, int(proc["owner_port"], 16))
    procs = {process.node: process for process in program.processes if process.node}
    for node, process in procs.items():
        if (node, ROOT_PORT) not in rows:
            rows[node, ROOT_PORT] = _silent_row(f"proc {process.name}", process.pid, process.remark)
    for node, proc in program.adopted().items():
        if (node, ROOT_PORT) not in rows:
            rows[node, ROOT_PORT] = _Row(f"proc on a worker[{proc['rank']}]", 0, "not answering")

    process_rows = {
        row.pid: row for (_, port), row in rows.items() if port == ROOT_PORT and not row.host
    }
    root = process_rows.get(program.controller_pid) or _silent_row(
        "<root>", program.controller_pid, ""
    )
    for address, row in rows.items():
        if row is root:
            continue
        owner_node, _ = owner = owners.get(address, (0, 0))
        # An owner that did not answer is stood in for by its process.
        owner_pid = procs[address[0]].owner_pid if not owner_node and address[0] in procs else -1
        parent = rows.get(owner) or rows.get((owner_node, ROOT_PORT)) or process_rows.get(owner_pid)
        (parent or root).children.append(row)
    return root


def _cells(row: _Row, branch: str = "", stem: str = "") -> Iterator[tuple[str, ...]]:
    queued = "" if row.queued is None else str(row.queued)
    pid = f"{row.pid}@{row.host}" if row.host else str(row.pid or "-")
    yield branch + row.name, pid, row.state, row.endpoint, queued
    children = sorted(row.children, key=lambda child: in_natural_order(child.name))
    for child in children:
        is_last = child is children[-1]
        yield from _cells(
            child, stem + ("`- " if is_last else "|- "), stem + ("   " if is_last else "|  ")
        )


def draw(program: Program) -> str:
    table = [_HEADINGS, *_cells(_build(program))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"Program {program.controller_pid}: {procfs.command_line(program.controller_pid)}"]
    lines += ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    lines += [
        f"{process.name}: pid {process.pid}" + (f", {process.remark}" if process.remark else "")
        for process in program.processes
        if not process.node
    ]
    return "\n".join(lines)
