"""`danaus ps`, on a program that hangs."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from danaus._ps import procfs
from waiting import PATIENCE, wait_until

PROGRAM = """
import ctypes, json, os, sys
from danaus.actor import Actor, endpoint, this_host

class Worker(Actor):
    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def hold_the_gil(self):
        with open("holding", "w") as marker:
            os.dup2(marker.fileno(), 100)
        library = ctypes.PyDLL(None)
        while True:
            library.write(100, b"x", 1)
            library.pause()

class Boss(Actor):
    @endpoint
    def hire(self):
        procs = this_host().spawn_procs({"at": 3}, name="floor", preload=["driver"])
        self.workers = procs.spawn("workers", Worker)
        pids = list(self.workers.pid.call().get().values())
        self.workers.slice(at=1).hold_the_gil.broadcast()
        for _ in range(5):
            self.workers.slice(at=1).pid.broadcast()
        return os.getpid(), pids

boss = this_host().spawn_procs({"at": 1}, name="office").spawn("boss", Boss)
boss_pid, pids = boss.hire.call_one().get()
print(json.dumps({"root": os.getpid(), "boss": boss_pid, "workers": pids}), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def pids(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ps")
    (folder / "hanging.py").write_text(PROGRAM)
    (folder / "driver.py").write_text("device = open('/dev/full')")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "hanging.py"], cwd=folder, **pipes) as program:
        try:
            pids = json.loads(program.stdout.readline())
            marker = folder / "holding"
            wait_until(lambda: marker.exists() and marker.stat().st_size, "the hang")
            yield pids
        finally:
            program.kill()


def run_ps(*arguments):
    command = [sys.executable, "-m", "danaus", "ps", "--timeout", str(PATIENCE)]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


def ps(*arguments):
    result = run_ps(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def rows(output):
    """By name: the depth in the tree, then the other cells that are not empty."""
    found = re.findall(r"^([|` -]*)(<root>|\S.*?\])  +(\d.*)$", output, re.MULTILINE)
    return {name: [len(stem) // 3, *re.split("  +", cells)] for stem, name, cells in found}


@pytest.fixture
def freeze():
    frozen = []

    def freeze(pid):
        frozen.append(pid)
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: procfs.is_frozen(pid), "the process to stop")

    yield freeze
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)


def test_each_proc_and_actor_is_below_its_owner(pids):
    output = ps(pids["root"])
    boss, workers = str(pids["boss"]), list(map(str, pids["workers"]))
    assert [(name, *cells[:2]) for name, cells in rows(output).items()] == [
        ("<root>", 0, str(pids["root"])),
        ("boss[0]", 1, boss),
        *[(f"proc floor[{rank}]", 2, pid) for rank, pid in enumerate(workers)],
        *[(f"workers[{rank}]", 2, pid) for rank, pid in enumerate(workers)],
        ("proc office[0]", 1, boss),
    ]
    assert "hanging.py" in output
    assert re.search(r"^host agent: pid \d+$", output, re.MULTILINE)
    assert re.search(r"^spare: pid \d+, not forked: it has /dev/full open$", output, re.MULTILINE)


def test_an_actor_that_holds_the_gil_shows_its_endpoint_and_queue(pids):
    wait_until(lambda: rows(ps(pids["root"]))["workers[1]"][-2:] == ["hold_the_gil", "5"])


def test_stacks_show_where_it_hangs(pids):
    sections = re.split("^Stacks of ", ps(pids["root"], "--stacks"), flags=re.MULTILINE)[1:]
    (hung,) = [section for section in sections if "in hold_the_gil" in section]
    assert hung.startswith(f"floor[1] (pid {pids['workers'][1]}):")
    assert 'hanging.py", line' in sections[0]
    assert "".join(sections).count("(pid ") == 5


def test_any_process_names_its_program(pids):
    assert ps(pids["workers"][0]).startswith(f"Program {pids['root']}:")
    controllers = set(procfs.Listeners().controllers())
    assert controllers & {pids["root"], pids["boss"], *pids["workers"]} == {pids["root"]}


def test_a_frozen_owner_is_stood_in_for_by_its_proc(pids, freeze):
    freeze(pids["boss"])
    output = ps(pids["root"], "--stacks")
    table = rows(output)
    assert table["proc office[0]"] == [1, str(pids["boss"]), "frozen"]
    assert table["proc floor[0]"][0] == table["workers[0]"][0] == 2
    assert f"office[0] (pid {pids['boss']}):\n  It is frozen." in output


def test_a_frozen_controller_hides_nothing_else(pids, freeze):
    freeze(pids["root"])
    table = rows(ps(pids["root"]))
    assert table["<root>"][-1] == "frozen"
    assert (table["boss[0]"][0], table["workers[2]"][0]) == (1, 2)


def test_bad_arguments_get_one_line():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        for arguments, reason in [([], "not part of"), (["--timeout", "0"], "positive")]:
            result = run_ps(stranger.pid, *arguments)
            assert (result.returncode, result.stderr.count("\n")) == (2, 1)
            assert reason in result.stderr
