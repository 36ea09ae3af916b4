"""`danaus kill`."""

from typing import Annotated

import typer


def command(
    context: Annotated[str | None, typer.Argument(help="Default: the current context.")] = None,
) -> int:
    """Give back the hosts of a job, and forget them."""
    from danaus.job import _commands, _contexts

    with _commands.one_line_errors():
        name = _contexts.current() if context is None else context
        was_there = _contexts.kill(name)
    print(f"Killed the job of context {name}" if was_there else f"Context {name} has no job")
    return 0
