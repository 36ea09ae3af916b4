"""The table of settings and this process's overrides. `danaus.config` is the public face."""

import os
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from danaus import _durations


class ChannelTransport(Enum):
    """How a client listens."""

    Unix = "ipc"
    Local = "local"
    TcpWithLocalhost = "tcp-localhost"
    TcpWithHostname = "tcp"
    Tls = "tls"
    MetaTlsWithHostname = "metatls-hostname"
    MetaTlsWithIpV6 = "metatls"


class Duration(str):
    """Marks a default whose setting is a duration."""


class Setting(NamedTuple):
    """The type of `default` is the setting's type. `alias` is Monarch's environment variable."""

    default: Any
    alias: str | None = None


SETTINGS = {
    "default_transport": Setting(ChannelTransport.Unix),
    "enable_log_forwarding": Setting(False, "HYPERACTOR_MESH_ENABLE_LOG_FORWARDING"),
    "enable_file_capture": Setting(False),
    "tail_log_lines": Setting(0),
    "prefix_with_rank": Setting(True),
    "message_delivery_timeout": Setting(Duration("30s"), "HYPERACTOR_MESSAGE_DELIVERY_TIMEOUT"),
    "host_spawn_ready_timeout": Setting(Duration("30s")),
    "mesh_proc_spawn_max_idle": Setting(Duration("30s")),
    "actor_spawn_max_idle": Setting(Duration("30s")),
    "supervision_watchdog_timeout": Setting(Duration("2m")),
    "get_proc_state_max_idle": Setting(Duration("1m")),
    "stop_actor_timeout": Setting(Duration("10s")),
    "process_exit_timeout": Setting(Duration("10s")),
    "cleanup_timeout": Setting(Duration("3s")),
    "mesh_terminate_timeout": Setting(Duration("10s")),
    "mesh_orphan_timeout": Setting(Duration("1m"), "HYPERACTOR_MESH_ORPHAN_TIMEOUT"),
    "mesh_attach_config_timeout": Setting(Duration("1m")),
    "preemption_grace": Setting(Duration("30s")),
    "message_ack_time_interval": Setting(Duration("500ms")),
    "codec_max_frame_length": Setting(10 << 30),
    "mailbox_bytes": Setting(256 << 20),
    "rdma_allow_tcp_fallback": Setting(True),
    "rdma_disable_ibverbs": Setting(False),
}

# Checked values only. Procs spawned later start with a copy.
overrides: dict[str, Any] = {}
# Called after the overrides change, for whatever keeps a copy of a setting.
observers: list[Callable[[], None]] = []

_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
# Decades, which leaves clocks of 64 bits room to add it.
_LONGEST_NS = 1 << 60


def checked(key: str, given: object) -> Any:
    """Returns `given` in its normal form, or raises if `key` cannot take it."""
    if key not in SETTINGS:
        from difflib import get_close_matches

        from danaus._monarch_settings import KEYS

        if key in KEYS:
            return given
        hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(key, SETTINGS, 1))
        raise ValueError(f"there is no setting {key!r}{hint}")
    kind = type(SETTINGS[key].default)
    if kind is Duration and isinstance(given, str):
        try:
            return _durations.write(_durations.parse(given))
        except ValueError as error:
            raise TypeError(f"{key}: {error}") from None
    if kind is ChannelTransport and isinstance(given, str):
        if given in (transport.value for transport in ChannelTransport):
            return ChannelTransport(given)
        if "://" in given:
            return given
        raise ValueError(f"{key}: {given!r} is neither a transport nor an address")
    if kind is float and type(given) is int:
        given = float(given)
    if type(given) is not kind:
        raise TypeError(f"{key} takes a value of type {kind.__name__}, not {given!r}")
    if isinstance(given, int | float) and not given >= 0:
        raise TypeError(f"{key} takes a number that is not negative, not {given!r}")
    return given


def _from_environment(key: str, variable: str) -> Any:
    text = os.environ[variable]
    kind = type(SETTINGS[key].default)
    try:
        if kind is bool:
            return checked(key, _BOOLEANS.get(text.lower(), text))
        return checked(key, kind(text) if kind in (int, float) else text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{variable}={text}: {error}") from None


def value(key: str) -> Any:
    """The environment variable of `key`, or else its override, or else its default."""
    default, alias = SETTINGS[key]
    for variable in (f"DANAUS_{key.upper()}", alias):
        if variable and os.environ.get(variable):
            return _from_environment(key, variable)
    return overrides.get(key, str(default) if isinstance(default, Duration) else default)


def nanoseconds(key: str) -> int:
    return min(_durations.parse(value(key)), _LONGEST_NS)


def seconds(key: str) -> float:
    return nanoseconds(key) / _durations.SECOND


def limit(key: str) -> float:
    """In seconds, for a setting where 0 means none."""
    return seconds(key) or _LONGEST_NS / _durations.SECOND
