"""Starting a job's workers, and reaching them."""

import socket
from collections.abc import Mapping, Sequence
from functools import partial

from danaus import _settings
from danaus.actor import HostMesh, attach, attach_to_workers
from danaus.actor._process import is_started, process
from danaus.job._key import Key
from danaus.job._waiting import Patience, Pending

_CONNECT_SECONDS = 3


def worker_command(python: str, **options: object) -> list[str]:
    """See _worker.py. An option that is True is a flag, and one that is None is left out."""
    command = [python, "-P", "-m", "danaus.job._worker"]
    for name, value in options.items():
        if value is not None:
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return command


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def knock(address: str) -> Pending | None:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return Pending(f"cannot connect to the worker at {address}: {error.strerror or error}")
    return None


def await_answers(addresses: Sequence[str], patience: Patience) -> None:
    """A worker may be up, and yet behind a firewall or on a network that is not ours."""
    limited = Patience(_settings.seconds("mesh_attach_config_timeout"), patience.cancelled)
    for address in addresses:
        limited.until(partial(knock, address))


def attach_meshes(
    sizes: Mapping[str, int], addresses: Sequence[str], key: Key | None
) -> dict[str, HostMesh]:
    """Deals out the workers in the order of `sizes`, and waits until all are attached."""
    key_file = key.for_attaching() if key else None
    meshes, first = {}, 0
    for name, size in sizes.items():
        workers = addresses[first : first + size]
        meshes[name] = attach_to_workers(workers=workers, name=name, key_file=key_file)
        first += size
    for hosts in meshes.values():
        if error := hosts.initialized.exception():
            raise error
    return meshes


def is_routed() -> bool:
    """Whether it is settled how this process reaches workers. A proc's host settles that."""
    return is_started() and (not process().is_client or process().via is not None)


def route_through(address: str, key: Key | None) -> None:
    """As `attach`, which must come before any other use of the API."""
    if not is_routed():
        if key:
            key.for_attaching()
        attach(address)
