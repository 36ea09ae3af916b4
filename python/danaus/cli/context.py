"""`danaus context`."""

from enum import StrEnum
from typing import Annotated

import typer

from danaus.errors import UsageError


class Action(StrEnum):
    create = "create"
    use = "use"
    rm = "rm"
    ls = "ls"


def command(
    action: Annotated[Action, typer.Argument(help="`rm` also kills the context's job.")],
    name: Annotated[str | None, typer.Argument(help="For all but `ls`.")] = None,
) -> int:
    """Keep several jobs side by side, and choose the one that the commands work on."""
    from danaus.job import _commands, _contexts

    if (name is None) != (action is Action.ls):
        raise UsageError(f"context {action} takes {'a' if name is None else 'no'} name")
    with _commands.one_line_errors():
        if name is None:
            for each in _contexts.names():
                print("*" if each == _contexts.current() else " ", each)
        else:
            {"create": _contexts.create, "use": _contexts.use, "rm": _contexts.remove}[action](name)
    return 0
