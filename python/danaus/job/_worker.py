"""The program that a scheduler runs on each host: `danaus worker`, told what only a job knows."""

import argparse
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from danaus import _link, _settings
from danaus.actor import _serving
from danaus.actor._addresses import Trust
from danaus.errors import DanausError
from danaus.job import _key
from danaus.job._addresses import tcp_address


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--listen", help="an address; by default this host's, with --port")
    parser.add_argument("--port", default=os.environ.get("MONARCH_PORT", "0"))
    parser.add_argument("--bind", help="an IP address or `any`, to listen elsewhere than announced")
    parser.add_argument("--key-file", default=os.environ.get(_key.VARIABLE))
    parser.add_argument("--needs", help="a folder that this host must see")
    parser.add_argument("--announce", help="write the address to ANNOUNCE.$SLURM_PROCID")
    parser.add_argument("--quiet", action="store_true", help="discard output after the address")
    parser.add_argument("--lifeline", type=int, help="die when this descriptor reaches its end")
    return parser.parse_args(words)


def _own_ip() -> str:
    """A cluster's name for a host tends to lead to the network that its hosts have in common."""
    if chosen := _link.interface() or os.environ.get("DANAUS_HOST_IP"):
        return chosen
    with suppress(OSError):
        for *_, (ip, *_) in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            if not _link.is_loopback(tcp_address(str(ip), 0)) and not str(ip).startswith("fe80"):
                return str(ip)
    return _link.guess_interface()


def _own_address(port: int, bind: str | None) -> str:
    ip = _own_ip()
    if bind == "any":
        bind = "::" if ":" in ip else "0.0.0.0"
    return tcp_address(ip, port) + (f"@{tcp_address(bind, port)}" if bind else "")


def _private_copy(path: str | None) -> str:
    """A Secret's file has the modes that Kubernetes gives it, and a job's goes with the job."""
    if not path:
        raise ValueError(f"it has no key: set {_key.VARIABLE}")
    try:
        return _key.Key(Path(path).expanduser().read_bytes()).file()
    except OSError as error:
        raise ValueError(
            f"it cannot read its key, {path}: {error.strerror}. Do all hosts see that folder?"
        ) from None


def _die_with(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _serve(arguments: argparse.Namespace) -> None:
    def announce(address: str) -> None:
        print(address, flush=True)
        if arguments.announce:
            rank = os.environ["SLURM_PROCID"]
            _key.write_private(Path(f"{arguments.announce}.{rank}"), address.encode())
        if arguments.quiet:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 1)
                os.dup2(nowhere.fileno(), 2)

    if arguments.lifeline is not None:
        os.set_inheritable(arguments.lifeline, False)
        threading.Thread(target=_die_with, args=(arguments.lifeline,), daemon=True).start()
    if arguments.needs and not os.path.isdir(arguments.needs):
        raise ValueError(f"it does not see {arguments.needs}, which all hosts must share")
    address = arguments.listen or _own_address(int(arguments.port), arguments.bind)
    key_file = None
    if address.startswith("tcp://"):
        key_file = os.environ[_key.VARIABLE] = _private_copy(arguments.key_file)
    _serving.serve(address, Trust(False, key_file), _settings.seconds("preemption_grace"), announce)


def main(words: Sequence[str] | None = None) -> None:
    try:
        _serve(_arguments(words))
    except (ValueError, LookupError, OSError, DanausError) as error:
        sys.exit(f"the worker on {socket.gethostname()} cannot run: {error}")


if __name__ == "__main__":
    main()
