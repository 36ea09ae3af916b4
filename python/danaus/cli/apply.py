"""`danaus apply`."""

from typing import Annotated

import typer


def command(
    job: Annotated[
        str | None,
        typer.Argument(metavar="[MODULE.ATTRIBUTE]", help="A job object. Default: the last one."),
    ] = None,
) -> int:
    """Get the hosts of a job, or reuse them. They stay until `danaus kill`."""
    from danaus.job import _commands, load_current_job, set_current_job

    with _commands.one_line_errors():
        if job is not None:
            set_current_job(job)
        state = load_current_job().state()
    for name, hosts in state._hosts.items():
        print(f"{name}: {len(hosts)} {'host' if len(hosts) == 1 else 'hosts'}")
    return 0
