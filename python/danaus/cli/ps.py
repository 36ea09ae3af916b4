"""`danaus ps`."""

import math
from typing import Annotated

import typer

from danaus.errors import UsageError


def command(
    pid: Annotated[
        int | None, typer.Argument(help="Any process of the program. Default: all your programs.")
    ] = None,
    stacks: Annotated[
        bool, typer.Option("--stacks", help="Also show each process's Python stacks.")
    ] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for answers.")] = 3.0,
) -> None:
    """Show a running program's supervision tree, with each actor's endpoint and queue."""
    from danaus._ps import procfs, survey, tree
    from danaus._ps import stacks as python_stacks

    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout is {timeout}, but must be a positive number of seconds")
    listeners = procfs.Listeners()
    controllers = listeners.controllers() if pid is None else [procfs.controller_of(pid)]
    if pid is not None and not listeners.nodes_in(controllers[0]):
        raise UsageError(f"process {pid} is not part of a running Danaus program of yours")
    if not controllers:
        print("No Danaus program of yours is running.")
    for controller in controllers:
        program = survey.survey(controller, listeners, timeout)
        print(tree.draw(program), end="\n\n", flush=True)
        if stacks:
            print(python_stacks.draw(program, timeout), end="\n\n", flush=True)
