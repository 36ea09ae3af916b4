"""The `danaus` command. Each subcommand is a module of this package with a function `command`."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from danaus import __version__
from danaus._text import printable
from danaus.errors import UsageError


def _show_version(asked: bool) -> None:
    if asked:
        print(f"danaus {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _application(wanted: str | None) -> typer.Typer:
    application = typer.Typer(
        help="Meshes of supervised actors, and training that does not stop for a fault.",
        add_completion=True,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    application.callback()(_options)
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    # Importing only the command that runs keeps its start short.
    for name in [wanted] if wanted in names else names:
        module = importlib.import_module(f"{__name__}.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        application.command(name, context_settings=settings)(module.command)
    return application


def _complain(text: str) -> None:
    """A file's name or contents may be in it, and must not drive the terminal."""
    print(f"danaus: {printable(text)}", file=sys.stderr)


def main() -> None:
    arguments = sys.argv[1:]
    try:
        application = _application(arguments[0] if arguments else None)
        status = application(arguments or ["--help"], prog_name="danaus", standalone_mode=False)
    except KeyboardInterrupt:
        status = 130
    except UsageError as error:
        _complain(str(error))
        status = 2
    except Exception as error:
        # Typer does not export the base class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        _complain(error.format_message())
        status = 2
    sys.exit(status if arguments else 1)
