"""Donors that count as other hosts, and so must be awake to send."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from danaus import _heal
from danaus.errors import PeerError
from waiting import PATIENCE, wait_until

STATE = bytes(range(251)) * 20_000
DONOR = """
import sys
from danaus import _heal
outlet = _heal.Outlet()
outlet.publish(1, [bytes(range(251)) * 20_000])
print(outlet.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start_donor(monkeypatch, tmp_path):
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))
    far = {"DANAUS_HOST_ID": "far", "DANAUS_INTERFACE": "127.0.0.1"}
    env = os.environ | far | {"DANAUS_RDMA_DISABLE_IBVERBS": "1"}
    with ExitStack() as stack:

        def start():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, "-c", DONOR]
            process = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
            stack.callback(process.kill)
            return process, process.stdout.readline().strip()

        yield start


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def is_gone(source):
    try:
        source.reach(0)
    except PeerError:
        return True
    return False


def test_the_others_finish_for_a_donor_that_falls_silent(start_donor):
    (frozen, first), (_, second) = start_donor(), start_donor()
    landing = bytearray(len(STATE))

    def allocate(sizes):
        freeze(frozen)
        return [landing]

    with closing(_heal.Source(first, 0.5)) as one, closing(_heal.Source(second, PATIENCE)) as two:
        assert _heal.fetch([one, two], 1, allocate, bool) == (0, len(STATE))
        assert (landing == STATE, two.transport) == (True, "tcp")
        with pytest.raises(PeerError):
            _heal.fetch([one], 1, allocate, bool)


def test_a_silent_donor_holds_up_neither_a_request_nor_a_cancellation(start_donor):
    donor, address = start_donor()

    def allocate(sizes):
        freeze(donor)
        return [bytearray(*sizes)]

    def give_up_once(started):
        if started:
            raise InterruptedError

    with closing(_heal.Source(address, None)) as source, pytest.raises(InterruptedError):
        _heal.fetch([source], 1, allocate, give_up_once)
    with closing(_heal.Source(address, None)) as source:
        source.pin(1)
        source.request(1)
    with closing(_heal.Source(address, 0.05)) as source, pytest.raises(PeerError, match="timed"):
        _heal.fetch([source], 1, allocate, bool)


def test_a_donor_is_reached_only_while_it_answers(start_donor):
    donor, address = start_donor()
    freeze(donor)
    with closing(_heal.Source(address, None)) as source:
        assert not source.reach(0.02)
        donor.send_signal(signal.SIGCONT)
        assert source.reach(PATIENCE)
        donor.kill()
        donor.wait()
        wait_until(lambda: is_gone(source))
    with closing(_heal.Source(address, None)) as source, pytest.raises(PeerError):
        source.reach(PATIENCE)


def test_a_donor_on_this_host_is_reached_at_once():
    with closing(_heal.Outlet()) as outlet, closing(_heal.Source(outlet.address)) as source:
        assert source.reach(0)
        outlet.close()
        wait_until(lambda: is_gone(source))
