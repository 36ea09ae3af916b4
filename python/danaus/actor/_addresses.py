"""The addresses of workers, and how connections to them are trusted."""

from __future__ import annotations

import os
import re
import warnings
from typing import NamedTuple

from danaus import _link
from danaus.actor._ids import ProcId

TRUST_ALL = "trust_all_connections"

_HOST_AND_PORT = re.compile(r"(?P<host>\[[^\s\[\]]+\]|[^\s\[\]:/@]+):(?P<fd>fd)?(?P<port>[0-9]+)")
_EXAMPLES = "such as tcp://10.0.0.1:26600, tcp://[::1]:26600 or ipc:///tmp/worker"


class UnixAddress(NamedTuple):
    path: str


class TcpAddress(NamedTuple):
    """Clients use `dial`. A worker listens at `bind`, or on the socket `fd` unless that is -1."""

    dial: str
    bind: str
    fd: int


class Trust(NamedTuple):
    """Whether anyone is trusted, and else where the key is. None is the process's default."""

    everyone: bool = False
    key_file: str | None = None


def _host_and_port(text: str, address: str) -> tuple[str, int]:
    if text.startswith("*"):
        raise NotImplementedError(f"cannot use {address}: write 0.0.0.0 or [::] in place of *")
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or int(match["port"]) > 0xFFFF:
        raise ValueError(f"{address!r} is not a worker's address, {_EXAMPLES}")
    return (f"{match['host']}:0", int(match["port"])) if match["fd"] else (text, -1)


def parse(address: str) -> UnixAddress | TcpAddress:
    """Takes these, each perhaps after `PROCID@`. A PATH that begins with @ is abstract.

    `ipc://PATH`, `inproc://N`, `tcp://HOST:PORT`, `tcp://HOST:fdN`, `tcp://DIAL@tcp://BIND`
    """
    if not isinstance(address, str):
        raise TypeError(f"a worker's address is a string, {_EXAMPLES}, not {address!r}")
    head, _, rest = address.partition("://")
    proc_id, _, scheme = head.rpartition("@")
    if proc_id:
        ProcId.from_string(proc_id)
    if scheme == "ipc" and rest:
        return UnixAddress("\0" + rest[1:] if rest.startswith("@") else rest)
    if scheme == "inproc" and rest:
        return UnixAddress(f"\0danaus/inproc/{os.getpid()}/{rest}")
    if scheme in ("tcp", "tls"):
        dial, _, bind = rest.partition(f"@{scheme}://")
        return TcpAddress(_host_and_port(dial, address)[0], *_host_and_port(bind or dial, address))
    if scheme == "metatls":
        raise NotImplementedError(f"cannot use {address}: write tcp://, which also uses TLS")
    raise ValueError(f"{address!r} is not a worker's address, {_EXAMPLES}")


def is_tcp(address: str | None) -> bool:
    return address is not None and isinstance(parse(address), TcpAddress)


def host_of(host_and_port: str) -> str:
    return host_and_port.rpartition(":")[0].strip("[]")


def checked_trust(
    private_key: object, ca: object, key_file: str | os.PathLike[str] | None
) -> Trust:
    if private_key is not None or ca not in (None, TRUST_ALL):
        raise NotImplementedError(
            "Danaus uses no certificates: leave out private_key and ca, and give both ends the "
            "same key_file or DANAUS_KEY_FILE"
        )
    if ca and key_file is not None:
        raise ValueError(f"give either key_file or ca={TRUST_ALL!r}, not both")
    return Trust(bool(ca), None if key_file is None else os.path.abspath(key_file))


def trust_everyone() -> None:
    """For all of this process's connections, since peers with no key must reach its memory too."""
    if not _link.trusts_everyone():
        warnings.warn(
            f"with {TRUST_ALL}, anyone who can reach this process or its procs over TCP can run "
            "code as you: leave it out, and give both ends the same DANAUS_KEY_FILE",
            stacklevel=3,
        )
    _link.trust_everyone()
