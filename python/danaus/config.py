"""Settings of the actor runtime. Environment variables beat overrides, which beat defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from danaus import _settings
from danaus._settings import ChannelTransport

__all__ = [
    "ChannelTransport",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]


def _announce() -> None:
    for observer in _settings.observers:
        observer()


def configure(**settings: Any) -> None:
    """Adds overrides, for this process and for the procs that it spawns afterwards.

    An unknown key is a ValueError and a wrong type a TypeError; then nothing changes.
    """
    _settings.overrides.update(
        {key: _settings.checked(key, given) for key, given in settings.items()}
    )
    _announce()


@contextmanager
def configured(**settings: Any) -> Iterator[dict[str, Any]]:
    """Adds overrides until the block ends, and yields all settings."""
    before = get_runtime_config()
    try:
        configure(**settings)
        yield get_global_config()
    finally:
        _settings.overrides.update(before)
        for key in _settings.overrides.keys() - before.keys():
            del _settings.overrides[key]
        _announce()


def get_global_config() -> dict[str, Any]:
    """Every setting, with the value that is in force."""
    return _settings.overrides | {key: _settings.value(key) for key in _settings.SETTINGS}


def get_runtime_config() -> dict[str, Any]:
    """The overrides alone."""
    return dict(_settings.overrides)


def clear_runtime_config() -> None:
    _settings.overrides.clear()
    _announce()
