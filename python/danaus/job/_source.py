"""What `allocate` needs of a scheduler."""

from __future__ import annotations

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from danaus import _durations
from danaus.job import _checks
from danaus.job._key import Key
from danaus.job._waiting import Patience


def unique_name(name: str) -> str:
    """One that every scheduler accepts, with room for what Kubernetes appends."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:24].rstrip("-")
    return f"{plain or 'danaus'}-{secrets.token_hex(5)}"


class Options:
    """Text options, each of which is taken once."""

    def __init__(self, scheduler: str, given: Mapping[str, str]) -> None:
        self._scheduler = scheduler
        self._known: list[str] = []
        self.rest = dict(given)

    def text(self, name: str) -> str | None:
        self._known.append(name)
        return self.rest.pop(name, None)

    def switch(self, name: str, default: bool) -> bool:
        text = self.text(name)
        if text is None:
            return default
        if text.lower() not in ("yes", "true", "1", "", "no", "false", "0"):
            raise ValueError(f"the option {name} is yes or no, not {text!r}")
        return text.lower() not in ("no", "false", "0")

    def seconds(self, name: str, default: float | None) -> float | None:
        text = self.text(name)
        if text is None:
            return default
        try:
            unit = "s" if text.replace(".", "", 1).isdigit() else ""
            return _durations.parse(text + unit) / _durations.SECOND
        except ValueError as error:
            raise ValueError(f"the option {name}: {error}") from None

    def port(self, default: int) -> int:
        text = self.text("port") or str(default)
        return _checks.fixed_port(int(text) if text.isdecimal() else text)

    def finish(self) -> None:
        if self.rest:
            raise ValueError(
                f"{self._scheduler} has no option {next(iter(self.rest))!r}; "
                f"it has: {', '.join(sorted(self._known))}"
            )


@dataclass(frozen=True)
class Wish:
    name: str
    hosts: int
    gpus: int | None
    shared: Path
    key: Key


class Source(ABC):
    """Hosts that can be replaced one at a time. Making one checks options, and asks for nothing."""

    # For a host to start, unless the user says otherwise.
    timeout: float | None = None
    # Whether its hosts would stay if this process were killed.
    needs_guardian = True

    @abstractmethod
    def __init__(self, wish: Wish, options: Options) -> None: ...

    @abstractmethod
    def start(self, patience: Patience) -> list[str]:
        """The addresses of listening workers."""

    @abstractmethod
    def replace(self, place: int, patience: Patience) -> str:
        """`place` indexes what `start` gave. Several may run at once, and again after an error."""

    @abstractmethod
    def release(self) -> None:
        """Also works on a copy that was pickled before `start`, in another process."""
