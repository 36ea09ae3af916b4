"""Slurm's own commands, in the plain formats that all its versions print alike."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from danaus.job._waiting import JobError, last_lines

_COMMAND_SECONDS = 120
# Variables that beat a script's own lines, or hide or add lines of output.
_OVERRIDING = (
    "SBATCH_JOB_NAME",
    "SBATCH_OUTPUT",
    "SBATCH_ERROR",
    "SBATCH_WAIT",
    "SBATCH_ARRAY_INX",
)
_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_")
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

# A flag and its value, if it has one.
Option = tuple[str, object]


def outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    """A new job would take an enclosing job's variables for its own options."""
    return {
        name: value
        for name, value in env.items()
        if name in _SETTINGS or not name.startswith(("SLURM_", "SRUN_", *_OVERRIDING))
    }


def run(*command: str, script: str = "", env: Mapping[str, str] | None = None) -> str:
    unfiltered = {k: v for k, v in (env or os.environ).items() if not k.startswith(_FILTERS)}
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(script),
            env=unfiltered,
            capture_output=True,
            timeout=_COMMAND_SECONDS,
            # Ctrl-C is for this program to act on.
            start_new_session=True,
        )
    except FileNotFoundError:
        raise JobError(f"{command[0]} is not on the PATH: is this a Slurm cluster?") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise JobError(f"cannot run {command[0]}: {error}") from None
    if done.returncode:
        said = last_lines(done.stderr.decode(errors="replace"), 5)
        raise JobError(said or f"{command[0]} ended with status {done.returncode}")
    return os.fsdecode(done.stdout)


def directive(flag: str, value: object = None) -> str:
    """sbatch splits such a line by quotes and backslashes of its own, and expands nothing."""
    if not re.fullmatch(r"-[A-Za-z]+|--[a-z][a-z0-9-]*", flag):
        raise ValueError(f"{flag!r} is not an option of sbatch")
    if value is None:
        return f"#SBATCH {flag}"
    text = str(value)
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError(f"sbatch cannot take a line break or control character in {flag}={text!r}")
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH {flag}{'=' if flag.startswith('--') else ' '}{text}"


def parse_arguments(arguments: Sequence[str]) -> list[Option]:
    """Takes "--flag", "--flag=value", "--flag value", "-fvalue", and a value after its flag."""
    if isinstance(arguments, str):
        raise TypeError(f"slurm_args is a sequence of options, not {arguments!r}")
    options: list[Option] = []
    for argument in arguments:
        if written := re.fullmatch(r"(--[^=\s]+|-[^-\s])(?:(?:=| *)(.+))?", argument, re.DOTALL):
            options.append((written[1], written[2]))
        elif options and options[-1][1] is None:
            options[-1] = (options[-1][0], argument)
        else:
            raise ValueError(f"{argument!r} is not an option of sbatch")
    return options


def file_pattern(path: str) -> str:
    """For --output, in which % starts a field."""
    if "\\" in path:
        raise ValueError(f"Slurm cannot write to a path with a backslash in it: {path!r}")
    return path.replace("%", "%%")


def submit(options: Sequence[Option], body: str, env: Mapping[str, str]) -> str:
    """The new job's id."""
    script = "\n".join(["#!/bin/bash", *(directive(*option) for option in options), body, ""])
    answer = run("sbatch", "--parsable", script=script, env=outside_any_job(env))
    if not (found := re.search(r"^(?:Submitted batch job )?([0-9]+)\b", answer, re.MULTILINE)):
        raise JobError(f"sbatch gave no job id, but: {shlex.quote(last_lines(answer))}")
    return found[1]


class Status(NamedTuple):
    state: str
    nodes: str
    reason: str

    @property
    def has_ended(self) -> bool:
        waiting = ("PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
        return not self.state.startswith(("RUNNING", "REQUEUE", "RESV_DEL_HOLD", *waiting))


def status(job: str) -> Status:
    try:
        line = run("squeue", "-h", "--states=all", f"--jobs={job}", "-o", "%T|%N|%r").strip()
    except JobError as error:
        if "Invalid job id" not in str(error):
            raise
        line = ""
    return Status(*line.split("|", 2)) if line else Status("ENDED", "", "None")


def node_names(nodes: str) -> list[str]:
    """Expands a list such as n[1-4]."""
    if not re.search(r"[\[,]", nodes):
        return nodes.split()
    return run("scontrol", "show", "hostnames", nodes).split()


def node_states(partition: str | None) -> dict[str, bool]:
    """For each node, whether it takes jobs."""
    where = [f"--partition={partition}"] if partition else []
    rows = [line.split() for line in run("sinfo", "-hN", *where, "-o", "%N %T").splitlines()]
    out_of_use = ("down", "drain", "fail", "future", "inval", "maint", "unknown")
    return {node: not state.startswith(out_of_use) and "*" not in state for node, state in rows}


def own_jobs(name: str) -> list[str]:
    """Those that are queued, running or still ending."""
    return run("squeue", "-h", f"--user={os.getuid()}", f"--name={name}", "-o", "%i").split()


def steps(job: str, prefix: str) -> list[str]:
    """The ids of the job's running steps whose names begin so."""
    if status(job).has_ended:
        return []
    lines = run("squeue", "-h", "--steps", f"--jobs={job}", "-o", "%i %j").splitlines()
    return [line.split()[0] for line in lines if line.partition(" ")[2].startswith(prefix)]


def cancel(*ids: str) -> None:
    if ids:
        run("scancel", "--quiet", *ids)


class Enclosing(NamedTuple):
    job: str
    nodes: list[str]


def enclosing() -> Enclosing | None:
    """The allocation that this process runs in. Its own node, which has work already, is last."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job or (found := status(job)).has_ended:
        return None
    own = os.environ.get("SLURMD_NODENAME")
    return Enclosing(job, sorted(node_names(found.nodes), key=lambda node: node == own))
