"""From the arguments of `spawn_procs` to a request for each process."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex

from danaus import _actor, _settings
from danaus.actor._command import BootstrapCommand, python_command, without_interpreter
from danaus.actor._context import context
from danaus.actor._errors import encode
from danaus.actor._launcher import Request
from danaus.actor._members import Members
from danaus.actor._pickling import dumps_whole
from danaus.actor._proc_mesh import Launch, Papers, ProcMesh
from danaus.actor._process import process
from danaus.mesh import Extent, Point, Shape

if TYPE_CHECKING:
    from danaus.actor._host_mesh import HostMesh

Commands = BootstrapCommand | Callable[[Point], BootstrapCommand]

_BINDINGS = {"physcpubind": "cpus", "cpunodebind": "cpu_nodes", "membind": "memory_nodes"}


@dataclass
class Order:
    name: str
    per_host: Mapping[str, int]
    bootstrap: Callable[[], Any] | None
    proc_bind: Sequence[Mapping[str, str]] | None
    command: Commands | None
    preload: Sequence[str]
    env: Mapping[str, str]
    log_dir: str | os.PathLike[str] | None


def _extent(hosts: HostMesh, per_host: Mapping[str, int]) -> Extent:
    if not isinstance(per_host, Mapping):
        raise TypeError(f"per_host maps names to sizes, as in {{'gpus': 8}}, but is {per_host!r}")
    if both := [label for label in per_host if label in hosts._labels]:
        raise ValueError(f"per_host repeats {both}, which the hosts' dimensions already use")
    for label, size in per_host.items():
        if not isinstance(size, SupportsIndex):
            raise TypeError(f"per_host gives {label!r} the size {size!r}, but it must be an int")
        if size < 1:
            raise ValueError(f"per_host gives {label!r} the size {size}, but it must be at least 1")
    return Extent([*hosts._labels, *per_host], [*hosts.extent.sizes, *per_host.values()])


def _bindings(given: Sequence[Mapping[str, str]] | None, count: int) -> list[dict[str, Any]]:
    if given is None:
        given = [{}] * count
    if not all(isinstance(entry, Mapping) for entry in given):
        raise TypeError(f"proc_bind takes a list with a dict for each proc, not {given!r}")
    if len(given) != count:
        raise ValueError(f"proc_bind has {len(given)} entries, but a host has {count} procs")
    bindings = []
    for entry in given:
        if unknown := entry.keys() - {*_BINDINGS, "cpus"}:
            raise ValueError(f"proc_bind takes {[*_BINDINGS, 'cpus']}, not {sorted(unknown)}")
        if not all(isinstance(value, str) for value in entry.values()):
            raise TypeError(f"proc_bind takes strings, not {dict(entry)}")
        binding = {option: entry.get(key) for key, option in _BINDINGS.items()}
        bindings.append(binding if any(binding.values()) else binding | {"cpus": entry.get("cpus")})
    return bindings


def _commands(hosts: HostMesh, order: Order, extent: Extent) -> list[BootstrapCommand]:
    given = order.command or python_command(hosts._python)

    def extended(command: object) -> BootstrapCommand:
        if not isinstance(command, BootstrapCommand):
            raise TypeError(f"bootstrap_command must give a BootstrapCommand, not {command!r}")
        return command.with_env(order.env)

    if callable(given):
        return [extended(given(Point(rank, extent))) for rank in range(extent.nelements)]
    return [extended(given)] * extent.nelements


def _log_dir(order: Order) -> str | None:
    if order.log_dir is not None:
        os.makedirs(order.log_dir, exist_ok=True)
        return os.path.abspath(order.log_dir)
    if not _settings.value("enable_file_capture"):
        return None
    folder = tempfile.mkdtemp(prefix="danaus-logs-")
    print(f"The output of {order.name} goes to {folder}", file=sys.stderr)
    return folder


def _cwd() -> bytes | None:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        return None


def _close(listener: int) -> None:
    if listener >= 0:
        os.close(listener)


def _reserve(hosts: HostMesh, per_host: int) -> dict[int, int]:
    """The listener of each node to come, or -1 where its own host makes that."""
    listeners: dict[int, int] = {}
    try:
        for launcher in map(hosts._launcher, range(len(hosts))):
            for _ in range(per_host):
                listeners.update([launcher.reserve()])
    except BaseException:
        for listener in listeners.values():
            _close(listener)
        raise
    return listeners


def spawn_procs(hosts: HostMesh, order: Order) -> ProcMesh:
    if not isinstance(order.name, str):
        raise TypeError(f"the procs' name must be a string, not {order.name!r}")
    if isinstance(order.preload, str):
        raise TypeError(f"preload takes a sequence of module names, not {order.preload!r}")
    if order.bootstrap is not None and not callable(order.bootstrap):
        raise TypeError(f"bootstrap must be callable, and {order.bootstrap!r} is not")
    owner, runtime = context().actor_instance, process()
    runtime.configure()
    extent = _extent(hosts, order.per_host)
    per_host = extent.nelements // len(hosts)
    bindings = _bindings(order.proc_bind, per_host)
    commands = _commands(hosts, order, extent)
    bootstrap = order.bootstrap and dumps_whole(order.bootstrap)
    log_dir = _log_dir(order)
    path = [entry if isinstance(entry, str) else os.fspath(entry) for entry in sys.path]
    forwards = _settings.value("enable_log_forwarding")
    shared = {
        "cwd": _cwd(),
        "tail_lines": _settings.value("tail_log_lines"),
        "forward_output": forwards,
        "start_idle_ns": _settings.nanoseconds("mesh_proc_spawn_max_idle"),
        "frozen_ns": _settings.nanoseconds("get_proc_state_max_idle"),
        "owner_frozen_ns": _settings.nanoseconds("supervision_watchdog_timeout"),
    }

    listeners = _reserve(hosts, per_host)
    nodes = tuple(listeners)
    members = Members(runtime.node.mesh_id(), "procs", order.name, nodes, extent, str(owner))
    procs = ProcMesh(members, hosts, forwards, Shape.from_extent(extent))
    launch = procs._launch = Launch(owner, nodes)
    owner._owned.add(members)
    adopted: list[int] = []
    try:
        settings = dict(_settings.overrides)
        papers = Papers(procs, runtime.controller, sys.argv, path, sys.prefix, settings, bootstrap)
        common = Request(
            command=commands[0],
            any_python=order.command is None and hosts._python is None,
            preload=list(order.preload),
            path=path,
            portable_path=without_interpreter(path) if order.preload else (),
            controller=runtime.controller,
            gateway=runtime.node.gateway,
            papers=pickle.dumps(papers),
            options={},
        )
        for rank, (node, launcher) in enumerate(procs._launchers()):
            log = log_dir and os.path.join(log_dir, f"{order.name.replace('/', '_')}.{rank}.log")
            options = shared | bindings[rank % per_host]
            options |= {"id": node, "name": f"{order.name}[{rank}]"}
            options["output_path"] = log and os.fsencode(log)
            request = common._replace(command=commands[rank], options=options)
            runtime.node.adopt(owner._port, node, members.mesh_id, rank)
            adopted.append(node)
            launcher.start(request, listeners[node], launch.on_event)
            _close(listeners.pop(node))
    except BaseException as error:
        _undo(procs, adopted, listeners, error)
        raise
    return procs


def _undo(procs: ProcMesh, adopted: list[int], unused: dict[int, int], why: BaseException) -> None:
    """The caller gets an exception and no mesh, so nothing of it may stay."""
    reason = f"spawn_procs failed: {why}"
    assert procs._launch is not None
    procs._launch.owner._owned.stopped(procs._members, reason)
    for listener in unused.values():
        _close(listener)
    for rank, node in enumerate(adopted):
        procs._hosts._launcher(procs._host_of(rank)).end(node, 0)
        if node in unused:
            process().node.proc_ended(node, (_actor.STOPPED, encode(reason), b""))
