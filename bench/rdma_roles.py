"""The processes of bench/rdma.py that stand on other hosts, or in the Soft-RoCE guest.

Usage: rdma_roles.py ROLE [ARGUMENT...]. Each prints one line of JSON, and servers then wait until
their input ends.
"""

import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from danaus import _heal
from report import medians

TURNS, HEALS = 5, 3


def rate(size: int, move: Callable[[], object]) -> float:
    """In bytes a second."""
    started = time.perf_counter()
    move()
    return size / (time.perf_counter() - started)


def filled(size: int) -> memoryview:
    return memoryview(bytearray(b"\1") * size)


def serve(answer: object) -> None:
    print(json.dumps(answer), flush=True)
    sys.stdin.read()


@contextmanager
def started(command: list[Any], **env: str) -> Iterator[Any]:
    """Runs a server, and gives its line."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | env) as server:
        assert server.stdout is not None
        yield json.loads(server.stdout.readline())


def command_for(role: str, *arguments: object) -> list[str]:
    return [sys.executable, __file__, role, *map(str, arguments)]


def owner(size: str) -> None:
    """Offers the same memory as a buffer, and through a bare socket."""
    from danaus.rdma import RDMABuffer

    data, listener = filled(int(size)), socket.create_server(("127.0.0.1", 0))

    def send() -> None:
        connection, _ = listener.accept()
        while connection.recv(1):
            connection.sendall(data)

    threading.Thread(target=send, daemon=True).start()
    serve([pickle.dumps(RDMABuffer(data)).hex(), listener.getsockname()[1]])


def _far_owner(stack: ExitStack, size: int, **env: str) -> tuple[Callable[[memoryview], None], int]:
    far = {"DANAUS_HOST_ID": "far", "DANAUS_INTERFACE": "127.0.0.1"}
    handle, port = stack.enter_context(started(command_for("owner", size), **far, **env))
    buffer = pickle.loads(bytes.fromhex(handle))
    return lambda landing: buffer.read_into(landing, timeout=600).get(), port


def tcp(size: str) -> None:
    # It takes both ends to go without encryption.
    os.environ.update(DANAUS_ENCRYPT_BULK="0", DANAUS_RDMA_DISABLE_IBVERBS="1")
    landing = filled(int(size))
    with ExitStack() as stack:
        clear, port = _far_owner(stack, len(landing))
        encrypted, _ = _far_owner(stack, len(landing), DANAUS_ENCRYPT_BULK="1")
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))

        def bare(into: memoryview) -> None:
            connection.send(b"?")
            assert connection.recv_into(into, 0, socket.MSG_WAITALL) == len(into)

        reads = {"clear": clear, "encrypted": encrypted, "bare": bare}
        sides = {
            name: partial(rate, len(landing), partial(read, landing))
            for name, read in reads.items()
        }
        print(json.dumps(medians(sides, 2 * TURNS + 1)))


def _ib_read_bw(size: int) -> float:
    """With our size of message, and as many in flight."""
    command = ["ib_read_bw", "-d", "rxe0", "-x", "1", "-F", "--output=bandwidth", "--report_gbits"]
    command += ["-s", str(1 << 20), "-t", "8", "-n", str(size >> 20)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        while server.poll() is None:
            client = subprocess.run([*command, "127.0.0.1"], capture_output=True, text=True)
            if client.returncode == 0:
                return float(client.stdout.split()[-1]) * 1e9 / 8
    raise RuntimeError("ib_read_bw failed")


def verbs(size: str) -> None:
    os.environ["DANAUS_RDMA_ALLOW_TCP_FALLBACK"] = "0"
    landing = filled(int(size))
    with ExitStack() as stack:
        read = partial(_far_owner(stack, len(landing))[0], landing)
        read()
        sides = {
            "danaus": partial(rate, len(landing), read),
            "ib_read_bw": partial(_ib_read_bw, len(landing)),
        }
        print(json.dumps(medians(sides, TURNS)))


def donor(size: str) -> None:
    outlet = _heal.Outlet()
    outlet.publish(0, [filled(int(size))])
    serve(outlet.address)


def joiner(size: str, *donors: str) -> None:
    landing = filled(int(size))

    def heal(addresses: tuple[str, ...]) -> None:
        with ExitStack() as stack:
            sources = [stack.enter_context(closing(_heal.Source(each))) for each in addresses]
            _heal.fetch(sources, 0, lambda _: [landing], bool)

    sides = {
        "one": partial(rate, len(landing), partial(heal, donors[:1])),
        "all": partial(rate, len(landing), partial(heal, donors)),
    }
    print(json.dumps(medians(sides, HEALS)))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "transfers between hosts will use TCP")
    roles: dict[str, Callable[..., None]] = {
        role.__name__: role for role in (owner, tcp, verbs, donor, joiner)
    }
    roles[sys.argv[1]](*sys.argv[2:])
