"""How the controller labels, merges and prints the lines that procs stream."""

import io
import sys
import threading
from types import SimpleNamespace

import pytest

from danaus.actor import _logs
from waiting import PATIENCE, wait_until

HOUR = 3600 * 10**9


@pytest.fixture(autouse=True)
def patient_flush(monkeypatch):
    monkeypatch.setattr(_logs, "_FLUSH_PATIENCE_SECONDS", PATIENCE)


def say(rank, text, window=0, is_stderr=False):
    _logs.on_lines(f"mesh[{rank}]", is_stderr, text.encode(), window)


def printed(capsys):
    _logs.flush()
    return tuple(capsys.readouterr())


def test_lines_keep_their_stream_and_order(capsys):
    say(3, "one\n\ntwo\rthree\n")
    say(0, "wrong\n", is_stderr=True)
    assert printed(capsys) == (
        "[mesh] [3] one\n[mesh] [3] \n[mesh] [3] two\rthree\n",
        "[mesh] [0] wrong\n",
    )


def test_similar_lines_merge_and_others_do_not(capsys):
    for rank, colour in enumerate(["red", "green", "blue"]):
        say(rank, f"step {rank}: loss 2.{rank}5 at 0x{rank}f\nmy own colour is {colour}\n", HOUR)
    say(1, "saving weights\nloading weights\n", HOUR)
    say(2, "saving weights\n", HOUR, is_stderr=True)
    assert printed(capsys) == (
        "[3 similar log lines] [mesh] [0] step 0: loss 2.05 at 0x0f\n"
        "[3 similar log lines] [mesh] [0] my own colour is red\n"
        "[1 similar log lines] [mesh] [1] saving weights\n"
        "[1 similar log lines] [mesh] [1] loading weights\n",
        "[1 similar log lines] [mesh] [2] saving weights\n",
    )


def test_a_window_closes_by_itself(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    say(0, "tick\n", window=10**7)
    assert wait_until(sys.stdout.getvalue) == "[1 similar log lines] [mesh] [0] tick\n"


def test_a_window_holds_only_so_many_kinds_of_line(monkeypatch):
    monkeypatch.setattr(_logs, "_GROUPS", 2)
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    say(0, "one\ntwo\n", HOUR)
    assert wait_until(sys.stdout.getvalue).count("\n") == 2


def test_a_stalled_terminal_costs_lines_and_says_so(capsys, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    stalled = SimpleNamespace(write=lambda _: entered.set(), flush=released.wait)
    monkeypatch.setattr(_logs, "_QUEUE_BYTES", 10)
    monkeypatch.setattr(sys, "stdout", stalled)
    say(0, "first\n")
    assert entered.wait(PATIENCE)
    for _ in range(5):
        say(0, "more\n")
    released.set()
    assert "dropped 3 log lines" in printed(capsys)[1]


def test_what_cannot_be_written_does_not_stop_later_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    say(0, "lost\n", is_stderr=True)
    say(0, "café\n")
    _logs.flush()
    assert sys.stdout.buffer.getvalue() == b"[mesh] [0] caf?\n"
