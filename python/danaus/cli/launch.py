"""`danaus launch`."""

import os
import shlex
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from danaus import _extras
from danaus._collective import MAX_MEMBERS
from danaus.cli import _config, _hosts, _watching
from danaus.cli.run import CONTEXT_SETTINGS, check_program
from danaus.compat import install
from danaus.errors import UsageError
from danaus.launch import preloads
from danaus.launch.script import Script
from danaus.replicas import controller, faults
from danaus.replicas.job import FaultPlan, Job
from danaus.replicas.views import say
from danaus.replicas.where import Where
from danaus.train.preparation import check_name, new_directory
from danaus.train.settings import seconds

__all__ = ["CONTEXT_SETTINGS", "command"]

_TORCH_PRELOAD = ("torch", "torch._dynamo", "danaus.ft.manager")


def command(
    context: typer.Context,
    program: Annotated[list[str], typer.Argument(help="SCRIPT or -m MODULE, then its arguments.")],
    replicas: Annotated[int, typer.Option(min=1, max=MAX_MEMBERS, help="Copies of it.")] = 2,
    procs: Annotated[int, typer.Option(min=1, max=1024, help="Processes a host of a replica.")] = 1,
    min_replicas: Annotated[int, typer.Option(min=1, help="The smallest quorum.")] = 1,
    compat: Annotated[bool, typer.Option("--compat", help="Make `import torchft` work.")] = False,
    preload: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="Import it once, for all restarts.")
    ] = None,
    fault: Annotated[
        str, typer.Option(metavar="KINDS", help=f"Inject {', '.join(faults.FROM_OUTSIDE)}.")
    ] = "none",
    fault_every: Annotated[str, typer.Option(metavar="T", help="Time between faults.")] = "10s",
    max_faults: Annotated[int | None, typer.Option(min=0, help="Faults to inject at most.")] = None,
    seed: Annotated[int, typer.Option(help="For the choice of faults.")] = 0,
    hang_timeout: Annotated[
        str | None, typer.Option(metavar="T", help="How long a replica may make no progress.")
    ] = None,
    join_timeout: Annotated[
        str, typer.Option(metavar="T", help="How long the first quorum waits for all.")
    ] = "60s",
    on: _hosts.On = None,
    on_option: _hosts.OnOption = None,
    hosts: _hosts.Hosts = None,
    hosts_per_replica: _hosts.HostsPerReplica = None,
    replicas_per_host: _hosts.ReplicasPerHost = None,
    spares: _hosts.Spares = None,
    gpus: _hosts.Gpus = None,
    host_timeout: _hosts.HostTimeout = None,
    dashboard: _watching.Dashboard = False,
    dashboard_port: _watching.DashboardPort = None,
    tensorboard: _watching.TensorBoard = False,
    config: _config.Config = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory.")] = None,
) -> int:
    """Run your own training script on replicas that are restarted when they fail."""
    if program[0].startswith("-") and program[0] != "-m":
        raise UsageError(f"No such option: {program[0]}")
    check_program(program)
    if min_replicas > replicas:
        raise UsageError(f"--min-replicas {min_replicas} is more than --replicas {replicas}")
    kinds = _kinds(fault)
    if replicas == 1 and set(kinds) - {"lighthouse"}:
        raise UsageError("--fault needs --replicas 2 or more: it never takes the last holder")
    where = Where(**_hosts.given(context.params)).with_agents_for(kinds)
    where.check_hosts(replicas, kinds)
    if tensorboard:
        _extras.require("tensorboard", "--tensorboard")
    access = _watching.access(dashboard, dashboard_port)
    if compat:
        install()
    directory = (out or new_directory()).absolute()
    ranks = procs * where.hosts_per_replica
    job = Job(
        title=f"Running {shlex.join(program)} on {replicas} x {ranks} procs, in {directory}",
        out=directory,
        replicas=replicas,
        procs=procs,
        work=partial(Script, program, directory.name),
        preload=(Script.__module__, "danaus.launch.warm"),
        env=_environment() | preloads.environment(_preload(preload or [])),
        min_replicas=min_replicas,
        join_timeout=_duration("join_timeout", join_timeout),
        hang_timeout=_duration("hang_timeout", hang_timeout) if hang_timeout else None,
        faults=FaultPlan(kinds, _duration("fault_every", fault_every), max_faults, seed),
        where=where,
        tensorboard=tensorboard,
    )
    _claim(directory)
    script = program[0] if program[0] == "-m" else os.path.abspath(program[0])
    resolved = {"program": [script, *program[1:]], "hosts": where.hosts}
    _config.record(directory, context.params | resolved)
    with _watching.serving(directory, access):
        outcome = controller.run(job)
    whole = bool(outcome.results) and outcome.signal is None
    controller.say_totals(outcome.totals, well=whole)
    say(f"Replicas that finished: {len(outcome.results)} of {replicas}")
    say(f"Their output: {directory / 'logs'}")
    return controller.conclude(directory, outcome, whole, finished=sorted(outcome.results))


def _duration(field: str, text: str) -> float:
    if (value := seconds(field, text)) <= 0:
        raise UsageError(f"--{field.replace('_', '-')} must be above zero, not {text}")
    return value


def _kinds(text: str) -> tuple[str, ...]:
    kinds = tuple(kind for kind in map(str.strip, text.split(",")) if kind != "none")
    for kind in kinds:
        if kind not in faults.FROM_OUTSIDE:
            offered = ", ".join(faults.FROM_OUTSIDE)
            raise UsageError(f"--fault has no kind {kind!r} for a script; it has {offered}")
    return kinds


def _preload(modules: list[str]) -> tuple[str, ...]:
    for module in modules:
        package = module.partition(".")[0]
        if not package or find_spec(package) is None:
            raise UsageError(f"--preload: there is no module {module!r}")
    return (*(_TORCH_PRELOAD if find_spec("torch") else ()), *modules)


def _environment() -> dict[str, str]:
    """The user's own variables, in place of the run's choices."""
    chosen = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GLOO_SOCKET_IFNAME")
    # numpy would start threads at import, and a template must have none.
    return {"OPENBLAS_NUM_THREADS": "1"} | {n: os.environ[n] for n in chosen if n in os.environ}


def _claim(directory: Path) -> None:
    check_name(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "events.jsonl").touch(exist_ok=False)
    except OSError as error:
        holds_run = (directory / "events.jsonl").exists()
        problem = "it already holds a run" if holds_run else error.strerror
        raise UsageError(f"--out {directory}: {problem}") from None
