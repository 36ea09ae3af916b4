"""`danaus exec`."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from danaus.errors import UsageError

# What follows the command's name is the command's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def _words(given: list[str], script: str | None) -> list[str]:
    if script is not None:
        try:
            text = sys.stdin.buffer.read() if script == "-" else Path(script).read_bytes()
        except OSError as error:
            raise UsageError(f"--script {script}: {error.strerror}") from None
        return ["bash", "-c", os.fsdecode(text), script, *given]
    if given in ([], ["-m"]):
        raise UsageError("give a command, -m MODULE or --script FILE")
    if given[0].startswith("-") and given[0] != "-m":
        raise UsageError(f"No such option: {given[0]}")
    return given


def command(
    words: Annotated[
        list[str] | None, typer.Argument(help="A command, SCRIPT.py or -m MODULE, with arguments.")
    ] = None,
    one: Annotated[bool, typer.Option("--one", help="On the first host (the default).")] = False,
    every: Annotated[bool, typer.Option("--all", help="On every host; output to files.")] = False,
    mesh: Annotated[
        str | None, typer.Option(metavar="NAME", help="On that mesh's hosts; output to files.")
    ] = None,
    point: Annotated[
        str | None, typer.Option(metavar="DIM=I,..", help="At that place in the (first) mesh.")
    ] = None,
    per_host: Annotated[
        list[str] | None, typer.Option(metavar="DIM=N", help="Several copies on each host.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option("-e", "--env", metavar="NAME=VALUE", help="Set a variable.")
    ] = None,
    workdir: Annotated[str | None, typer.Option(metavar="DIR", help="On the hosts.")] = None,
    kill: Annotated[bool, typer.Option("--kill", help="Kill the job afterwards.")] = False,
    script: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run this bash script; - reads it.")
    ] = None,
) -> int:
    """Run a command on the hosts of the current job, and exit with the highest status."""
    from danaus.job import DEFAULT_JOB_PATH, _commands, _contexts, exec_command, load_current_job

    if one + every + (mesh is not None or point is not None) > 1:
        raise UsageError("give only one of --one, --all, and --mesh or --point")
    cmd = _words(words or [], script)
    place = None if point is None else _commands.indices("--point", [point])
    copies = _commands.indices("--per-host", per_host or [])
    variables = _commands.pairs("-e", env or [])
    to_files = every or (mesh is not None and place is None)
    with _commands.one_line_errors():
        job = load_current_job()
        try:
            meshes = job.state()._hosts
            if mesh is not None and mesh not in meshes:
                raise UsageError(f"the job has no mesh {mesh!r}; it has: {', '.join(meshes)}")
            names = [mesh] if mesh is not None else list(meshes)[: None if every else 1]
            folder = None
            if to_files:
                logs = Path(DEFAULT_JOB_PATH).with_name("logs")
                logs.mkdir(exist_ok=True)
                folder = Path(tempfile.mkdtemp(prefix="exec-", dir=logs))
                print(f"Output: {folder}")
            runs = [
                exec_command(
                    meshes[name],
                    cmd,
                    variables,
                    workdir,
                    folder and folder / name.replace("/", "_") / "$SUBDIR",
                    rank=None if to_files or place is not None else 0,
                    point=place,
                    per_host=copies,
                )
                for name in names
            ]
            return max((run.get() for run in runs), default=0)
        finally:
            if kill:
                job._discard()
                _contexts.kill(_contexts.current())
