"""Callers without the key, at each kind of port that Danaus opens."""

import contextlib
import itertools
import os
import pickle
import random
import re
import resource
import socket
import ssl
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from waiting import PATIENCE, wait_until

DESCRIPTORS = 128
ALERT = rb"\x15\x03.\x00\x02.."

CLIENT = """
import sys
from danaus.actor import Actor, attach_to_workers, endpoint

class Echo(Actor):
    @endpoint
    def echo(self, value):
        return value

for turn, _ in enumerate(sys.stdin, 1):
    procs = attach_to_workers(workers=[sys.argv[1]]).spawn_procs()
    answer = procs.spawn("echo", Echo).echo.call_one(5 * turn).get()
    procs.stop().get()
    print(answer, flush=True)
"""


class Trap:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def client_hello():
    sent = ssl.MemoryBIO()
    connection = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname="x")
    with pytest.raises(ssl.SSLWantReadError):
        connection.do_handshake()
    return sent.read()


def whole_openings(trap):
    pickled = pickle.dumps(Trap(trap))
    return [
        b"GET /status HTTP/1.1\r\n\r\n",
        pickled,
        struct.pack("<I", len(pickled)) + pickled,
        random.Random(0).randbytes(30_000),
        b"\xff" * 30_000,
        # A TLS record that opens a handshake message of 16 MiB.
        b"\x16\x03\x01\x40\x00\x01\xff\xff\xff" + bytes(30_000),
        client_hello(),
    ]


def call(port, opening):
    caller = socket.create_connection(("127.0.0.1", port), PATIENCE)
    with contextlib.suppress(ConnectionError):
        caller.sendall(opening)
    return caller


def answer_to(port, opening):
    answer = b""
    with call(port, opening) as caller, contextlib.suppress(ConnectionError):
        while more := caller.recv(4096):
            answer += more
    return answer


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


class Service:
    """The process that listens at `ports`, and one that has the key and uses them."""

    def __init__(self, pid, ports, user):
        self.pid, self.ports, self._user, self._turns = pid, ports, user, itertools.count(1)

    def assert_it_works(self):
        print(file=self._user.stdin, flush=True)
        assert self._user.stdout.readline() == f"{5 * next(self._turns)}\n"


@pytest.fixture(scope="module", params=["training", "worker"])
def service(request, tmp_path_factory):
    env = os.environ | {
        "DANAUS_KEY_FILE": str(tmp_path_factory.mktemp("key") / "key"),
        "DANAUS_INTERFACE": "127.0.0.1",
        "DANAUS_LINK_TIMEOUT": str(PATIENCE),
    }
    with contextlib.ExitStack() as stack:

        def start(*arguments, limited=False):
            command = [sys.executable, *arguments]
            if limited:
                command = ["sh", "-c", f'ulimit -n {DESCRIPTORS}; exec "$@"', "sh", *command]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        if request.param == "training":
            server = user = start(Path(__file__).with_name("small_run.py"), limited=True)
            addresses = server.stdout.readline()
        else:
            server = start("-m", "danaus", "worker", "--listen", "tcp://127.0.0.1:0", limited=True)
            addresses = server.stdout.readline()
            user = start("-c", CLIENT, addresses.strip())
        ports = [int(port) for port in re.findall(r"127\.0\.0\.1:(\d+)", addresses)]
        assert len(ports) == (3 if server is user else 1)
        yield Service(server.pid, ports, user)


def test_a_stranger_gets_nothing_unpickled_and_hears_at_most_an_alert(service, tmp_path):
    for port, opening in itertools.product(service.ports, whole_openings(tmp_path / "sprung")):
        assert re.fullmatch(b"(?s)(" + ALERT + b")?", answer_to(port, opening))
    service.assert_it_works()
    assert not (tmp_path / "sprung").exists()


def test_a_flood_costs_bounded_memory_and_stalls_nothing(service, tmp_path):
    unfinished = [
        b"\x16",
        client_hello()[:-1],
        b"\x16\x03\x01\x10\x00\x01\x00\x0f\xfc" + bytes(4000),
    ]
    openings = [b"", *unfinished, *whole_openings(tmp_path / "sprung")]
    over, calls = threading.Event(), []

    def flood():
        for opening in itertools.cycle(openings):
            if over.is_set():
                return
            for port in service.ports:
                # Waiting for the answer keeps the kernel's queue from overflowing.
                call(port, opening).close()
                calls.append(answer_to(port, b"\xff" * 16))

    service.assert_it_works()
    before = resident_bytes(service.pid)
    with contextlib.ExitStack() as stack:
        # More half-open connections than the process has descriptors.
        for port, index in itertools.product(service.ports, range(DESCRIPTORS + 10)):
            stack.enter_context(call(port, unfinished[index % len(unfinished)]))
        thread = threading.Thread(target=flood)
        thread.start()
        stack.callback(thread.join)
        stack.callback(over.set)
        service.assert_it_works()
        wait_until(lambda: len(calls) >= 1500, "the flood")
        service.assert_it_works()
        assert resident_bytes(service.pid) - before < 24 << 20
