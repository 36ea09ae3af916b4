"""The flags that say where a run's hosts come from."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from danaus.cli._small_files import read_text
from danaus.replicas.where import SOURCES, Where, read_hosts
from danaus.train.settings import seconds


def _option(metavar: str, text: str, default: object) -> Any:
    return typer.Option(
        metavar=metavar, help=text, show_default=str(default), rich_help_panel="Hosts"
    )


On = Annotated[str | None, _option("WHERE", f"{', '.join(SOURCES)}.", Where.on)]
OnOption = Annotated[
    list[str] | None, _option("NAME=VALUE", "For the scheduler. Repeatable.", "none")
]
Hosts = Annotated[
    list[str] | None, _option("ADDR,..", "Workers that are running, or @FILE.", "none")
]
HostsPerReplica = Annotated[int | None, _option("N", "Hosts that a replica spans.", 1)]
ReplicasPerHost = Annotated[int | None, _option("N", "Replicas that share a host.", "fewest")]
Spares = Annotated[int | None, _option("N", "Hosts to keep ready for a move.", Where.spares)]
Gpus = Annotated[int | None, _option("N", "GPUs to ask for on each host.", "none")]
HostTimeout = Annotated[
    str | None, _option("T", "Silence after which a host is lost.", f"{Where.host_timeout:g}s")
]


def given(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the flags that the user gave, as the fields of Where."""
    fields = {
        name: parameters[name]
        for name in Where.__dataclass_fields__
        if parameters[name] not in (None, (), [])
    }
    if "hosts" in fields:
        fields["hosts"] = read_hosts(_listed(fields["hosts"]))
    if "on_option" in fields:
        fields["on_option"] = tuple(fields["on_option"])
    if "host_timeout" in fields:
        fields["host_timeout"] = seconds("host_timeout", fields["host_timeout"])
    return fields


def _listed(values: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each text with addresses in it, after the words that say where it stands."""
    for value in values:
        if value.startswith("@"):
            what = f"--hosts {value}"
            lines = read_text(Path(value[1:]).expanduser(), what).split("\n")
            for number, line in enumerate(lines, 1):
                yield f"{what}, line {number}", line.partition("#")[0]
        else:
            yield "--hosts", value
