"""`danaus train`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from danaus import _extras
from danaus.cli import _config, _hosts, _watching
from danaus.errors import UsageError
from danaus.replicas import faults
from danaus.replicas.where import flag
from danaus.train.preparation import prepared
from danaus.train.presets import PRESETS
from danaus.train.settings import SYNCS, Settings, seconds

_DURATIONS = ("fault_every", "hang_timeout", "join_timeout")


def _option(metavar: str, text: str, default: object) -> Any:
    """Every option defaults to None, so that `--resume` can tell which ones were given."""
    return typer.Option(metavar=metavar, help=text, show_default=str(default))


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text, show_default=False)


def command(
    context: typer.Context,
    replicas: Annotated[
        int | None, _option("N", "Replicas, each with a whole model.", Settings.replicas)
    ] = None,
    procs: Annotated[
        int | None,
        _option("N", "Processes a host of a replica, for FSDP2.", Settings.procs),
    ] = None,
    steps: Annotated[int | None, _option("N", "Optimizer steps to commit.", Settings.steps)] = None,
    model: Annotated[
        str | None,
        _option("M", f"{', '.join(PRESETS)}, or a Hugging Face name or folder.", Settings.model),
    ] = None,
    data: Annotated[
        list[str] | None,
        _option("PATH", "Text, JSON, Parquet or a folder. Repeatable.", "built in"),
    ] = None,
    text_field: Annotated[
        str | None, _option("NAME", "The text's field in JSON or Parquet.", Settings.text_field)
    ] = None,
    batch_size: Annotated[int | None, _option("N", "Sequences a microbatch.", "by model")] = None,
    seq_len: Annotated[int | None, _option("N", "Tokens a sequence.", "by model")] = None,
    lr: Annotated[float | None, _option("X", "AdamW's peak rate.", "by model")] = None,
    accumulate: Annotated[
        int | None, _option("N", "Microbatches a replica and step.", Settings.accumulate)
    ] = None,
    clip: Annotated[
        float | None, _option("X", "The gradient's largest norm; 0 for any.", Settings.clip)
    ] = None,
    eval_every: Annotated[
        int | None, _option("N", "Steps between losses on held-out data.", "at the end")
    ] = None,
    seed: Annotated[
        int | None, _option("N", "For weights, data and faults.", Settings.seed)
    ] = None,
    sync: Annotated[str | None, _option("MODE", f"{', '.join(SYNCS)}.", Settings.sync)] = None,
    sync_every: Annotated[
        int | None, _option("N", "Steps a round of diloco or localsgd.", Settings.sync_every)
    ] = None,
    fragments: Annotated[
        int | None,
        _option("N", "Parts of the model that diloco syncs in turn.", Settings.fragments),
    ] = None,
    fragment_delay: Annotated[
        int | None, _option("N", "Steps that overlap a fragment's sync.", Settings.fragment_delay)
    ] = None,
    quantize: Annotated[bool | None, _switch("--quantize", "Sync diloco in 8 bits.")] = None,
    exact: Annotated[
        bool | None, _switch("--exact", "The same bits with any faults and any number of replicas.")
    ] = None,
    microbatches: Annotated[
        int | None, _option("N", "Microbatches a step, with --exact.", Settings.microbatches)
    ] = None,
    fault: Annotated[
        list[str] | None, _option("KINDS", f"Faults to inject: {', '.join(faults.KINDS)}.", "none")
    ] = None,
    fault_every: Annotated[
        str | None, _option("T", "Time between faults.", f"{Settings.fault_every:g}s")
    ] = None,
    max_faults: Annotated[int | None, _option("N", "Faults to inject at most.", "no limit")] = None,
    hang_timeout: Annotated[
        str | None, _option("T", "How long a replica may make no progress.", "from step times")
    ] = None,
    join_timeout: Annotated[
        str | None,
        _option("T", "How long the first quorum waits for all.", f"{Settings.join_timeout:g}s"),
    ] = None,
    checkpoint_every: Annotated[
        int | None, _option("N", "Steps between checkpoints.", "at the end and on Ctrl-C")
    ] = None,
    resume: Annotated[
        bool | None, _switch("--resume", "Go on from the newest whole checkpoint in --out.")
    ] = None,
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
    out: Annotated[str | None, _option("DIR", "The run directory.", "runs/<time>")] = None,
) -> int:
    """Train a language model on replicas that survive faults."""
    _extras.require("train", "training")
    folder = None if out is None else Path(_path("out", out))
    tensorboard |= bool(resume and folder and os.path.isdir(folder / "tensorboard"))
    if tensorboard:
        _extras.require("tensorboard", "--tensorboard")
    access = _watching.access(dashboard, dashboard_port)
    with prepared(folder, **_given(context)) as settings:
        from danaus.train.run import run

        _config.record(settings.out, settings.flags() | {"tensorboard": tensorboard})
        with _watching.serving(settings.out, access):
            return run(settings, tensorboard)


def _given(context: typer.Context) -> dict[str, Any]:
    """The flags that the user gave, as the fields of Settings."""
    given = {
        name: value
        for name, value in context.params.items()
        if name in Settings.__dataclass_fields__ and name != "out" and value not in (None, (), [])
    }
    for name in given.keys() & _DURATIONS:
        given[name] = seconds(name, given[name])
    if given.get("model", Settings.model) not in PRESETS:
        given["model"] = _model(given["model"])
    if "data" in given:
        given["data"] = tuple(_path("data", path) for path in given["data"])
    if "fault" in given:
        kinds = (kind.strip() for kinds in given["fault"] for kind in kinds.split(","))
        given["fault"] = tuple(dict.fromkeys(kind for kind in kinds if kind != "none"))
    return given | _hosts.given(context.params)


def _model(text: str) -> str:
    """A folder's whole path, or else a name."""
    path = _path("model", text)
    if os.path.isdir(path):
        return path
    if text.startswith(("/", ".", "~")):
        raise UsageError(f"--model {text}: there is no such folder")
    return text


def _path(field: str, text: str) -> str:
    if not text:
        raise UsageError(f"{flag(field)} needs a path, not an empty string")
    return os.path.abspath(os.path.expanduser(text))
