"""The `danaus` command. Each subcommand is a module of this package with a function `command`."""

import importlib
import pkgutil
import sys

import typer

from danaus.errors import UsageError


def _application(wanted: str | None) -> typer.Typer:
    application = typer.Typer(
        help="Meshes of supervised actors, and training that does not stop for a fault.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    application.callback()(lambda: None)
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    # Importing only the command that runs keeps its start short.
    for name in [wanted] if wanted in names else names:
        module = importlib.import_module(f"{__name__}.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        application.command(name, context_settings=settings)(module.command)
    return application


def main() -> None:
    arguments = sys.argv[1:]
    try:
        application = _application(arguments[0] if arguments else None)
        status = application(arguments or ["--help"], prog_name="danaus", standalone_mode=False)
    except KeyboardInterrupt:
        status = 130
    except UsageError as error:
        print(f"danaus: {error}", file=sys.stderr)
        status = 2
    except Exception as error:
        # Typer does not export the base class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        print(f"danaus: {error.format_message()}", file=sys.stderr)
        status = 2
    sys.exit(status if arguments else 1)
