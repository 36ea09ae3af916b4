"""Buffers between plain processes, on this host and on one that only counts as another."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from danaus import _link, _rdma
from danaus.errors import AuthenticationError, PeerError
from danaus.rdma import RDMABuffer
from waiting import PATIENCE

SIZE = 9_000_001
CONTENT = (bytes(range(251)) * (SIZE // 251 + 1))[:SIZE]

OWNER = f"""
import pickle, sys
from danaus.rdma import RDMABuffer
data = bytearray(bytes(range(251)) * {SIZE // 251 + 1})
pickle.dump(RDMABuffer(memoryview(data)[:{SIZE}]), sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""
ELSEWHERE = {"DANAUS_HOST_ID": "elsewhere", "DANAUS_INTERFACE": "127.0.0.1"}

pytestmark = pytest.mark.filterwarnings("ignore::danaus.rdma.RDMATcpFallbackWarning")
on_both_hosts = pytest.mark.parametrize("place", [{}, ELSEWHERE], ids=["here", "elsewhere"])


@pytest.fixture(autouse=True)
def _settings(monkeypatch, tmp_path):
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))
    monkeypatch.setenv("DANAUS_RDMA_DISABLE_IBVERBS", "1")


@pytest.fixture
def start_owner():
    with ExitStack() as stack:

        def start(place):
            command = [sys.executable, "-Wignore", "-c", OWNER]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(
                subprocess.Popen(command, env=os.environ | place, **pipes)
            )
            stack.callback(process.kill)
            return process, pickle.load(process.stdout)

        yield start


def read(buffer, timeout=PATIENCE):
    data = bytearray(buffer.size())
    buffer.read_into(memoryview(data), timeout=timeout).get()
    return data


def run(program):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@on_both_hosts
def test_bytes_take_the_network_only_between_hosts(start_owner, place):
    _, buffer = start_owner(place)
    before = _link.traffic()[1]
    assert read(buffer) == CONTENT
    assert (_link.traffic()[1] - before >= SIZE) == bool(place)

    async def reverse():
        await buffer.write_from(memoryview(CONTENT[::-1]), timeout=PATIENCE)

    asyncio.run(reverse())
    assert read(buffer) == CONTENT[::-1]


@on_both_hosts
def test_a_frozen_owner_times_out_and_a_dead_one_fails(start_owner, place):
    owner, buffer = start_owner(place)
    _, other = start_owner(place)
    owner.send_signal(signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)
    landing = bytearray(SIZE)
    patient = [buffer.read_into(memoryview(landing), timeout=10 * PATIENCE) for _ in range(5)]
    with pytest.raises(TimeoutError, match="behind earlier ones"):
        buffer.read_into(memoryview(landing), timeout=0.05).get()
    assert read(other) == CONTENT
    owner.kill()
    owner.wait()
    for future in (*patient, buffer.read_into(memoryview(landing), timeout=PATIENCE)):
        with pytest.raises(PeerError):
            future.get()
    assert landing == bytes(SIZE)


def test_another_key_gets_nothing(start_owner, tmp_path):
    _, buffer = start_owner(ELSEWHERE | {"DANAUS_KEY_FILE": str(tmp_path / "other")})
    with pytest.raises(AuthenticationError):
        read(buffer)


def test_an_owner_that_does_not_listen_for_other_hosts_is_named_as_such(start_owner):
    _, buffer = start_owner({"DANAUS_HOST_ID": "elsewhere"})
    with pytest.raises(PeerError, match="DANAUS_INTERFACE"):
        read(buffer)


def test_a_forbidden_fallback_fails_with_the_reason(start_owner, monkeypatch):
    _, buffer = start_owner(ELSEWHERE)
    monkeypatch.setenv("DANAUS_RDMA_ALLOW_TCP_FALLBACK", "0")
    with pytest.raises(PeerError, match="ibverbs path is closed"):
        read(buffer)


def test_a_handle_gains_a_port_once_the_program_spans_hosts():
    done = run("""
import os, pickle
from danaus.rdma import RDMABuffer
buffer = RDMABuffer(memoryview(b"early"))
RDMABuffer(memoryview(b"again"))
print(b"127.0.0.1:" in pickle.dumps(buffer))
os.environ["DANAUS_INTERFACE"] = "127.0.0.1"
print(b"127.0.0.1:" in pickle.dumps(buffer))
""")
    assert done.stdout.split() == ["False", "True"]
    assert done.stderr.count("RDMATcpFallbackWarning: transfers between hosts will use TCP") == 1


def test_a_forked_child_starts_afresh_and_an_exit_waits_for_no_transfer():
    done = run("""
import os, sys
from danaus.rdma import RDMABuffer
data, landing = bytearray(b"parent"), bytearray(6)
buffer = RDMABuffer(memoryview(data))
buffer.read_into(memoryview(landing)).get()
if not (child := os.fork()):
    RDMABuffer(memoryview(b"child!")).read_into(memoryview(landing)).get()
    buffer.write_from(memoryview(landing)).get()
    sys.exit()
print(os.waitpid(child, 0)[1], data.decode(), "torch" in sys.modules)
large = RDMABuffer(memoryview(bytes(8 << 20)))
landing = bytearray(large.size())
for _ in range(1000):
    large.read_into(memoryview(landing))
""")
    assert (done.returncode, done.stdout.split()) == (0, ["0", "child!", "False"]), done.stderr


def test_importing_loads_no_verbs_library():
    done = run("import danaus.rdma; print(open('/proc/self/maps').read())")
    assert "libdanaus" in done.stdout
    assert "libibverbs" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("paths", [_rdma.DIRECT | _rdma.SOCKET, _rdma.SOCKET])
def test_a_buffer_may_pass_four_gibibytes(paths, monkeypatch, aliased):
    monkeypatch.setattr("danaus.rdma._probe.allowed_paths", lambda: paths)
    source, landing = aliased(), aliased()
    source[-5:] = b"final"
    buffer = RDMABuffer(source)
    buffer.read_into(landing, timeout=PATIENCE).get()
    buffer.drop().get()
    assert landing[-5:] == b"final"
