"""However the controller ends, nothing of the run is left (S2)."""

import contextlib
import os
import pty
import signal
import time

import psutil
import pytest

from running import QUICK, Run, gated, is_gone

FLAGS = ("--replicas", 2, "--steps", 4, *QUICK)


def belongings(family):
    """The names of the processes' sockets, and the named shared memory that they map."""
    sockets = {c.laddr for p in family for c in p.net_connections("unix") if c.laddr}
    mapped = {m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm/")}
    return sockets, mapped


@pytest.mark.parametrize("ending", ["return", "exception", "SIGTERM", "SIGKILL", "agent"])
def test_nothing_is_left(tmp_path, ending):
    gate = tmp_path / "pause-2"
    gate.touch()
    if ending == "exception":
        (tmp_path / "exception").touch()
    with Run(tmp_path / "run", *FLAGS, env=gated(tmp_path)) as run:
        run.wait_for("commit", step=2)
        run.until(lambda: len(run.of("proc_started")) == 7)
        family = run.family()
        sockets, mapped = belongings(family)
        assert sockets
        assert {e["pid"] for e in run.of("proc_started")[1:]} <= {p.pid for p in family}
        if ending == "agent":
            run.kill(run.pid("agent"))
        elif ending == "exception":
            run.process.send_signal(signal.SIGALRM)
        elif ending == "SIGKILL":
            run.process.kill()
        else:
            if ending == "SIGTERM":
                run.process.terminate()
                run.wait_for("stopping")
            gate.unlink()
        run.finish({"return": 0, "SIGKILL": -signal.SIGKILL}.get(ending, 1))

    deadline = time.monotonic() + 2
    while (left := [p for p in family if not is_gone(p)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not left
    assert not sockets & {c.laddr for c in psutil.net_connections("unix")}
    assert not any(map(os.path.exists, mapped))
    if ending == "agent":
        assert "the host agent was lost" in run.output
    if ending == "exception":
        assert "ZeroDivisionError: told to fail" in run.output


def test_a_second_ctrl_c_ends_a_save_and_says_so(tmp_path):
    (tmp_path / "save").touch()
    with Run(tmp_path / "run", *FLAGS, env=gated(tmp_path)) as run:
        run.until((tmp_path / "saving-0-1").exists)
        run.interrupt()
        run.wait_for("stopping")
        run.interrupt()
        run.finish(130)
    assert "Nothing is saved" in run.output
    assert "Traceback" not in run.output


def test_a_closed_pipe_changes_nothing(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    env = {"PYTHONUNBUFFERED": ""}
    with Run(tmp_path / "run", *FLAGS, stdout=writer, stderr=writer, env=env) as run:
        os.close(writer)
        run.finish()
    assert run.summary["steps"] == 4


def test_a_terminal_gets_the_live_view(tmp_path):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "100"}
    with Run(tmp_path / "run", *FLAGS, stdout=theirs, env=env) as run:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                screen += chunk
        run.finish()
    for words in ("\x1b[", "step 4/4", "tokens/s", "restarts", "finished", "Faults survived: 0"):
        assert words.encode() in screen
    assert os.fsencode(run.out / "model") in screen
