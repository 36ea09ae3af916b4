"""Flags in a TOML file: `--config`, and the file in which each run records its own."""

import contextlib
import difflib
import json
import os
import re
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from danaus.cli._small_files import read_text
from danaus.errors import UsageError
from danaus.train.files import write_text

_FORMAT = 1
_HEADING = "# The flags of this run. To repeat it, give this file to --config.\n"
_NOT_RECORDED = ("config", "out", "resume", "dashboard", "dashboard_port")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def _load(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None and not context.resilient_parsing:
        kinds = typing.get_type_hints(context.command.callback)
        kinds = {p.name: kinds[p.name] for p in context.command.params if p.name in kinds}
        context.default_map = _flags_in(path, kinds)
    return path


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Flags in TOML. Those given here win.", callback=_load, is_eager=True
    ),
]


def _flags_in(path: Path, kinds: Mapping[str, Any]) -> dict[str, Any]:
    what = f"--config {path}"
    text = read_text(path, what)
    try:
        table = tomllib.loads(text) if max(map(_key_depth, text.split("\n"))) < 16 else None
    except RecursionError:
        table = None
    except ValueError as error:
        raise UsageError(f"{what}: not TOML: {error}") from None
    if table is None:
        raise UsageError(f"{what}: nested too deeply; a flag takes a value, or a list of them")
    if (version := table.pop("format", _FORMAT)) != _FORMAT:
        raise UsageError(f"{what}: it has format {version!r}; this Danaus reads {_FORMAT}")
    flags: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().removeprefix("--").replace("-", "_")
        try:
            if name not in kinds or name == "config":
                raise ValueError(_unknown(key, value, kinds))
            if name in flags:
                raise ValueError(f"{key} is given twice")
            flags[name] = _beside(path.parent, name, _value(key, value, kinds[name]))
        except ValueError as error:
            raise UsageError(f"{what}{_line_of(key, text)}: {error}") from None
    return flags


def _key_depth(line: str) -> int:
    """The parser's time grows with the square of this."""
    key = line.partition("#")[0].partition("=")[0]
    return key.count(".") if "=" in line or key.lstrip().startswith("[") else 0


def _unknown(key: str, value: object, kinds: Mapping[str, Any]) -> str:
    if isinstance(value, dict):
        return f"flags stand at the top of the file, not under [{key}]"
    near = difflib.get_close_matches(key[:64].replace("-", "_"), kinds, n=1)
    return f"there is no flag {key!r}" + "".join(f"; did you mean {n}?" for n in near)


def _line_of(key: str, text: str) -> str:
    found = re.search(rf"""^[ \t\["']*{re.escape(key)}["' \t]*[=\].]""", text, re.MULTILINE)
    return f", line {len(text[: found.start()].splitlines()) + 1}" if found else ""


def _value(key: str, value: object, annotation: Any) -> object:
    kind = next(iter(typing.get_args(annotation)), annotation)
    if annotation == list[str] or kind == list[str]:
        if isinstance(value, dict) and key.replace("-", "_") == "on_option":
            value = [f"{name}={_value(name, each, str)}" for name, each in value.items()]
        return [_value(key, each, str) for each in (value if isinstance(value, list) else [value])]
    if kind not in (bool, int, float):
        # A time may be a bare number of seconds.
        kind, value = str, str(value) if type(value) in (int, float) else value
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise ValueError(f"{key} must be {_KINDS[kind]}, not {json.dumps(value, default=str)[:80]}")
    return value


def _beside(folder: Path, name: str, value: Any) -> Any:
    """Paths in a config start from its folder."""

    def path(text: str) -> str:
        return text and os.path.join(folder, os.path.expanduser(text))

    match name, value:
        case "data", [*paths]:
            return list(map(path, paths))
        case "hosts", [*words]:
            return [f"@{path(word[1:])}" if word.startswith("@") else word for word in words]
        case "program", [script, *arguments] if script != "-m":
            return [path(script), *arguments]
        case "model", str() if os.path.isfile(os.path.join(path(value), "config.json")):
            return path(value)
        case "out", str():
            return path(value)
    return value


def record(out: Path, flags: Mapping[str, object]) -> None:
    """Writes `flags.toml`, unless the user has a file of that name there."""
    path = out / "flags.toml"
    lines = [_HEADING, f"format = {_FORMAT}\n"]
    for name, value in flags.items():
        if name not in _NOT_RECORDED and value not in (None, (), []):
            written = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
            lines.append(f"{name.replace('_', '-')} = {written}\n")
    # A directory that cannot be written is reported by the run itself.
    with contextlib.suppress(OSError):
        if not path.exists() or path.read_bytes().startswith(_HEADING.encode()):
            write_text(path, "".join(lines).encode(errors="replace").decode())
