"""`danaus report`."""

from pathlib import Path
from typing import Annotated

import typer

from danaus.errors import UsageError


def command(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs to compare.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to write.", show_default="report.html in DIR"),
    ] = None,
) -> None:
    """Write runs as one HTML file, with their curves on the same axes."""
    from danaus.dashboard.report import report
    from danaus.replicas.views import say
    from danaus.train.files import write_text

    text, path = report(directories), out or directories[0] / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {path} must end in .html")
    try:
        write_text(path, text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    say(f"Report: {path}")
