"""What the commands `apply`, `exec`, `kill` and `context` share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from danaus.errors import DanausError, UsageError


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise UsageError(str(error)) from None
    except (DanausError, OSError) as error:
        print(f"danaus: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def pairs(flag: str, given: list[str]) -> dict[str, str]:
    for entry in given:
        if "=" not in entry[1:]:
            raise UsageError(f"{flag} takes NAME=VALUE, not {entry!r}")
    return dict(entry.split("=", 1) for entry in given)


def indices(flag: str, given: list[str]) -> dict[str, int]:
    found = pairs(flag, [entry.strip() for entries in given for entry in entries.split(",")])
    for name, value in found.items():
        if not value.strip().isdecimal():
            raise UsageError(f"{flag} takes a number for {name}, not {value!r}")
    return {name.strip(): int(value) for name, value in found.items()}
