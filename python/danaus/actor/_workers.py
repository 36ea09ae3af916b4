"""Serving a machine as a host, and attaching to machines that do."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from danaus import _settings
from danaus._settings import ChannelTransport
from danaus.actor._addresses import (
    TcpAddress,
    checked_trust,
    is_tcp,
    parse,
    trust_everyone,
)
from danaus.actor._attachment import Attachment
from danaus.actor._context import current_rank, this_host
from danaus.actor._future import Future
from danaus.actor._host_mesh import HostMesh
from danaus.actor._process import is_started, process
from danaus.mesh import Extent, Shape

KeyFile = str | os.PathLike[str] | None


def start_worker_loop_forever(
    *, private_key: object = None, ca: object = None, address: str, key_file: KeyFile = None
) -> Future[None]:
    """Serves this machine as a host, from threads. Resolves when a client shuts it down.

    Over TCP it admits those who have the key in `key_file` (by default `DANAUS_KEY_FILE`), or with
    `ca="trust_all_connections"` anyone. On a Unix socket it admits only this user.
    """
    from danaus.actor._serving import Server

    trust = checked_trust(private_key, ca, key_file)
    if trust.everyone and is_tcp(address):
        trust_everyone()
    return Server(address, trust).ended


def run_worker_loop_until_shutdown(
    *, private_key: object = None, ca: object = None, address: str, key_file: KeyFile = None
) -> None:
    """As `start_worker_loop_forever`, and waits.

    In the main thread, SIGTERM or SIGUSR1 is a notice of preemption: it tells its clients, and
    returns when its procs have ended, or after `preemption_grace`.
    """
    from danaus.actor._serving import serve

    trust = checked_trust(private_key, ca, key_file)
    if trust.everyone and is_tcp(address):
        trust_everyone()
    serve(address, trust, _settings.seconds("preemption_grace"))


def run_worker_loop_forever(
    *, private_key: object = None, ca: object = None, address: str, key_file: KeyFile = None
) -> NoReturn:
    """As `run_worker_loop_until_shutdown`, and then exits."""
    run_worker_loop_until_shutdown(
        private_key=private_key, ca=ca, address=address, key_file=key_file
    )
    sys.exit(0)


def attach_to_workers(
    *,
    private_key: object = None,
    ca: object = None,
    workers: Sequence[str | Future[str]],
    name: str | None = None,
    key_file: KeyFile = None,
) -> HostMesh:
    """A mesh with one dimension, "hosts", of workers that may still be starting.

    Each call connects anew. `ca` and `key_file` must be as the workers have them.
    """
    trust = checked_trust(private_key, ca, key_file)
    if isinstance(workers, str) or not workers:
        raise ValueError(f"workers must be a list of at least one address, not {workers!r}")
    known = {rank: each for rank, each in enumerate(workers) if not isinstance(each, Future)}
    for address in known.values():
        place = parse(address)
        if isinstance(place, TcpAddress) and place.dial.endswith(":0"):
            raise ValueError(
                f"cannot attach to {address}: give the port that the worker listens on"
            )
    if trust.everyone and any(map(is_tcp, known.values())):
        trust_everyone()
    runtime = process()
    runtime.configure()
    attachment = Attachment(list(workers), trust, runtime.node.gateway)
    for rank in known:
        attachment.link(rank)
    hosts = HostMesh(attachment, None, Shape.from_extent(Extent(["hosts"], [len(workers)])))
    hosts._owns = True
    return hosts


def _become_worker(addresses: list[str]) -> None:
    start_worker_loop_forever(address=addresses[current_rank().rank])


def hosts_from_config(name: str) -> HostMesh:
    """Starts two workers on this machine, and attaches to them."""
    addresses = [f"ipc://@danaus/worker/{os.urandom(8).hex()}" for _ in range(2)]
    workers = this_host().spawn_procs({"hosts": 2}, partial(_become_worker, addresses), name)
    hosts = attach_to_workers(workers=addresses)
    hosts._attachment.workers = workers
    return hosts


_enabled: object = None


def enable_transport(transport: ChannelTransport | str) -> None:
    """Chooses where the client listens for other hosts, before any other use of the API.

    It listens only once it attaches to a worker over TCP, and by default on the address from which
    it reaches that worker. Processes on one machine use shared memory whatever this says.
    """
    global _enabled
    chosen = _settings.checked("default_transport", transport)
    if isinstance(chosen, str):
        parse(chosen)
    if _enabled is not None and chosen != _enabled:
        raise RuntimeError(f"cannot enable {chosen}: {_enabled} is already enabled")
    if _enabled is None and is_started():
        raise RuntimeError("enable_transport must come before any other use of the API")
    _enabled = _settings.overrides["default_transport"] = chosen


def attach(addr: str) -> None:
    """Makes the client reach all workers through the one at `addr`, as behind a forwarded port.

    It must come before any other use of the API. Nothing ever needs to dial a client, so this is
    only for one that cannot dial the others. `this_host()` stays local.
    """
    if is_started():
        raise RuntimeError("attach must come before any other use of the API")
    if isinstance(place := parse(addr), TcpAddress):
        process().via = place.dial
