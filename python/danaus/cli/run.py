"""`danaus run`: runs a Python program, which may be written for Monarch or torchft."""

import os
import sys
from typing import Annotated

import typer

from danaus.cli import _watching
from danaus.compat import install
from danaus.errors import UsageError

# What follows the script's name is the script's own.
CONTEXT_SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def check_program(program: list[str]) -> None:
    if program[0] == "-m" and len(program) == 1:
        raise UsageError("-m needs the name of a module")
    if program[0] != "-m" and not os.path.exists(program[0]):
        raise UsageError(f"there is no script {program[0]}")


def command(
    program: Annotated[list[str], typer.Argument(help="SCRIPT or -m MODULE, then its arguments.")],
    compat: Annotated[
        bool, typer.Option("--compat", help="Make `import monarch` and `import torchft` work.")
    ] = False,
    dashboard: _watching.Dashboard = False,
    dashboard_port: _watching.DashboardPort = None,
) -> None:
    """Run a Python program, with Danaus in place of Monarch and torchft if you ask."""
    check_program(program)
    if access := _watching.access(dashboard, dashboard_port):
        _watching.watch_program(access)
    if compat:
        install()
    os.execv(sys.executable, [sys.executable, *program])
