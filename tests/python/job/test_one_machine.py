"""ProcessJob, LocalJob, exec_command and `allocate("process")`."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from danaus.actor import attach_to_workers, this_host
from danaus.errors import AuthenticationError
from danaus.job import JobError, LocalJob, ProcessJob, _allocation, allocate, exec_command
from running import is_gone
from scenes import HOSTILE, Witness, on_each, scene_command
from waiting import PATIENCE, wait_until

WORKER_PID = "__import__('psutil').Process().parents()[1].pid"


def process_job():
    return ProcessJob({"a": 1, "b": 2}, {"NOTE": f"{HOSTILE}\n"})


def name_workers():
    state = process_job().state()
    print(*on_each(state.a, WORKER_PID), *on_each(state.b, WORKER_PID))


def use_and_kill():
    job = process_job()
    state = job.state()
    assert on_each(state.b, "os.environ['NOTE']") == [f"{HOSTILE}\n"] * 2
    witness = state.a.spawn_procs().spawn("witness", Witness)
    workers = witness.evaluate_on_job.call_one(job, "b", WORKER_PID).get()
    procs = [psutil.Process(pid) for pid in on_each(state.b, "os.getpid()")]
    job.kill()
    assert all(map(is_gone, procs))
    print(*workers)


def test_a_process_job_outlives_its_script_until_it_is_killed(here):
    first = here.play(name_workers).split()
    workers = [psutil.Process(int(pid)) for pid in first]
    assert len(set(first)) == 3
    assert here.play(use_and_kill).split() == first[1:]
    assert all(map(is_gone, workers))


def test_a_process_job_that_lost_a_worker_is_replaced(here):
    workers = [psutil.Process(int(pid)) for pid in here.play(name_workers).split()]
    workers[1].kill()
    wait_until(lambda: is_gone(workers[1]))
    here.play(name_workers)
    assert all(map(is_gone, workers))


def test_a_worker_that_cannot_start_gives_its_reason():
    job = ProcessJob({"a": 1}, {"DANAUS_PREEMPTION_GRACE": "soon"})
    with pytest.raises(JobError, match=r"ended as it started: .*'soon' is not a duration"):
        job.state()
    with pytest.raises(RuntimeError, match="no batch mode"):
        job.apply(__file__)
    assert not job.active


def test_a_local_job_runs_a_batch_script_on_its_meshes():
    Path("-a script.py").write_text(
        "import os; from danaus.job import ProcessJob\n"
        "print(ProcessJob({'other': 1}).state(), os.environ['MONARCH_BATCH_JOB'])"
    )
    job = LocalJob(["x", "y"])
    job.apply("-a script.py")
    assert job.process.wait(PATIENCE) == 0
    printed = Path(f".monarch/logs/{job.apply_id}/stdout.log").read_text()
    assert printed == "JobState({'x': HostMesh({}), 'y': HostMesh({})}) 1\n"


def run_commands():
    hosts = ProcessJob({"a": 2}).state().a
    Path(HOSTILE).mkdir()
    Path(HOSTILE, "show.py").write_text(
        "import os, sys\n"
        "place = [os.environ[f'MONARCH_{name}'] for name in ('RANK_hosts', 'RANK_g', 'SIZE_g')]\n"
        "print(place, sys.argv[1:], repr(os.environ['NOTE']))\n"
        "sys.stderr.buffer.write(b'\\xff' * 300_000)\n"
        "exit(3 * int(place[0]) + int(place[1]))"
    )
    words, text = ["show.py", "", f"{HOSTILE}\n"], f"{HOSTILE}\n"
    options = {"env": {"NOTE": text}, "workdir": HOSTILE, "per_host": {"g": 2}}
    assert exec_command(hosts, words, output_dir="out/$SUBDIR", **options).get() == 4
    assert len(os.listdir("out")) == 4
    shown = Path("out/hosts_1_g_0/stdout.txt").read_text()
    assert shown == f"{['1', '0', '2']} {words[1:]} {text!r}\n"
    assert Path("out/hosts_0_g_1/stderr.txt").read_bytes() == b"\xff" * 300_000
    assert exec_command(hosts, words, output_dir="one", rank=0, **options).get() == 1
    assert len(Path("one/stdout.txt").read_text().splitlines()) == 2
    assert exec_command(hosts, words, output_dir="one", point={"g": 0}, **options).get() == 3

    assert exec_command(hosts, ["no such program"], rank=1).get() == 127
    assert exec_command(this_host(), ["sh", "-c", "kill -TERM $$"]).get() == 128 + signal.SIGTERM
    assert exec_command(hosts, ["sh", "-c", "sleep 1000 & printf unfinished"], rank=0).get() == 0
    with pytest.raises(JobError, match=r"did not run to its end: (?s:.*)SIGKILL"):
        exec_command(hosts, ["sh", "-c", "kill -KILL $PPID"], rank=0).get()
    for wrong in ({"rank": 2}, {"point": {"gpus": 0}}, {"rank": 0, "point": {}}):
        with pytest.raises(ValueError, match=r"there is no|not both"):
            exec_command(hosts, ["true"], **wrong)


def test_exec_command_passes_text_and_gives_the_highest_status(here):
    done = here.attempt(*scene_command(run_commands))
    assert done.stderr == "danaus: no such program: No such file or directory\n"
    assert (done.returncode, done.stdout) == (0, "unfinished")
    assert not list(Path().rglob("pwned"))


def replace_hosts():
    with allocate("process", 2) as allocation, ThreadPoolExecutor() as threads:
        old = allocation.addresses
        Path("other").write_text("the key of another job")
        Path("other").chmod(0o600)
        with pytest.raises(AuthenticationError):
            attach_to_workers(workers=old, key_file="other").initialized.get()
        assert list(threads.map(allocation.replace, old)) == allocation.addresses
        with pytest.raises(ValueError, match="not in the allocation"):
            allocation.replace("tcp://127.0.0.1:0")
        hosts = attach_to_workers(workers=allocation.addresses, key_file=allocation.key_file)
        workers = [psutil.Process(pid) for pid in on_each(hosts, WORKER_PID)]
        assert set(workers) == set(psutil.Process().children())
        key = Path(allocation.key_file).read_text()
        assert not any(key in str([each.cmdline(), each.environ()]) for each in workers)
        hosts.stop().get()
    assert all(map(is_gone, workers))
    with pytest.raises(JobError, match="has ended"):
        allocation.replace(allocation.addresses[0])


def test_an_allocation_replaces_hosts_and_ends_with_its_block(here):
    here.play(replace_hosts)


def test_an_address_that_was_given_out_again_stands_for_its_first_holder(monkeypatch):
    monkeypatch.setattr(_allocation, "await_answers", lambda *_: None)
    successors = {0: "b", 1: "c"}
    source = SimpleNamespace(start=lambda _: ["a", "b"], replace=lambda n, _: successors.pop(n))
    allocation = _allocation.Allocation(source, "", None)
    allocation._start()
    assert [allocation.replace(address) for address in "ab"] == allocation.addresses == ["b", "c"]


def hold_hosts():
    with allocate("process", 2):
        print(flush=True)
        sys.stdin.read()


def test_an_allocation_ends_with_its_killed_holder(here):
    with here.start(*scene_command(hold_hosts)) as holder:
        holder.stdout.readline()
        workers = psutil.Process(holder.pid).children()
    assert len(workers) == 2
    wait_until(lambda: all(map(is_gone, workers)))
