"""Jobs, allocations and training on a real Slurm."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from danaus import configure
from danaus.actor import attach_to_workers
from danaus.job import JobError, SlurmJob, allocate
from running import ENDLESS, QUICK, Run
from scenes import HOSTILE, Witness, on_each, scene_command
from waiting import wait_until

NODE = "os.uname().nodename"
ON_SLURM = ("--on", "slurm", "--host-timeout", "10m", *QUICK, *ENDLESS)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ask(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def check_nothing_is_left(slurm):
    assert not slurm.live_jobs()
    assert not list(Path().rglob(".danaus-*")) + list(Path().rglob("pwned"))
    wait_until(lambda: not slurm.processes(), "the end of the nodes' processes")


def hostile_job():
    return SlurmJob(
        {"a": 1, "b": 2},
        python_exe=os.path.abspath(f"{HOSTILE}\n.sh"),
        slurm_args=[f"--comment={HOSTILE} \\", "-p", "short"],
        job_name=HOSTILE,
        time_limit="5",
        log_dir=HOSTILE,
        gpus_per_node=2,
    )


def start_job():
    job = hostile_job()
    state = job.state()
    assert on_each(state.a, "os.environ['CUDA_VISIBLE_DEVICES']") == ["0,1"]
    print(*on_each(state.a, NODE), *on_each(state.b, NODE))


def reuse_job():
    job = hostile_job()
    witness = job.state().a.spawn_procs().spawn("witness", Witness)
    print(*witness.evaluate_on_job.call_one(job, "b", NODE).get())
    job.kill()


def test_a_job_lasts_until_it_is_killed_and_its_text_stays_text(slurm):
    python = Path(f"{HOSTILE}\n.sh")
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o700)
    nodes = slurm.play(start_job).split()
    (job,) = slurm.jobs()
    assert nodes == ["h1", "h2", "h3"]
    assert slurm.run("squeue", "-ho", "%j|%k|%P") == f"{HOSTILE}|{HOSTILE} \\|short\n"

    (key,) = Path(HOSTILE).glob(".*/key")
    assert key.stat().st_mode & 0o777 == 0o600
    script = slurm.run("scontrol", "write", "batch_script", job, "-")
    log = Path(HOSTILE, f"slurm-{job}.out").read_text()
    assert key.read_text() not in str([script, log, slurm.processes()])

    assert slurm.play(reuse_job).split() == nodes[1:]
    check_nothing_is_left(slurm)


def fail_to_start():
    def check(message, size=1, **options):
        job = SlurmJob({"a": size}, **options)
        with pytest.raises((JobError, ConnectionError, RuntimeError), match=message):
            job.state()
        assert not job.active

    check("^sbatch: error: invalid partition specified: absent", partition="absent")
    check("Requested node configuration is not available", gpus_per_node=3)
    check("will not start: Partition(Config|TimeLimit)$", partition="short", time_limit="6")
    check(r"is over \((FAILED|COMPLETING).*no-python.*No such file", 2, python_exe="no-python")
    late = {"slurm_args": ["--hold"], "job_start_timeout": 0.5}
    check(r"^gave up after 0.5 s: Slurm job \d+ is PENDING \(JobHeldUser\)$", **late)
    configure(mesh_attach_config_timeout="1s")
    check(r"10\.77\.0\.\d:22222", bind_to="127.0.0.1")


def test_a_failed_start_gives_the_scheduler_s_reason_and_cancels_the_job(slurm):
    slurm.play(fail_to_start)
    check_nothing_is_left(slurm)


def submit_script():
    Path("a script.py").write_text(
        "from danaus.job import SlurmJob, exec_command\n"
        "hosts = SlurmJob({'a': 2}).state().a\n"
        "exit(exec_command(hosts, ['hostname'], output_dir='names').get())"
    )
    SlurmJob({"a": 2}).apply("a script.py")


def test_a_batch_script_finds_its_allocation_which_ends_with_it(slurm):
    slurm.play(submit_script)
    wait_until(lambda: not slurm.jobs())
    assert sorted(Path("names/stdout.txt").read_text().split()) == ["h1", "h2"]


def use_enclosing_job():
    enclosing = os.environ["SLURM_JOB_ID"]
    where = f"({NODE}, os.environ['SLURM_JOB_ID'])"
    job = SlurmJob({"a": 2})
    assert on_each(job.state().a, where) == [("h1", enclosing), ("h2", enclosing)]
    job.kill()

    with pytest.raises(JobError, match=r"4 hosts are needed.* has 3"), allocate("slurm", 4):
        pass
    with allocate("slurm", 2) as allocation:
        # First the spare node, and then the one that was given up longest ago.
        for node in ("h3", "h1"):
            address = allocation.replace(allocation.addresses[0])
            hosts = attach_to_workers(workers=[address], key_file=allocation.key_file)
            assert on_each(hosts, where) == [(node, enclosing)]
            hosts.stop().get()
    wait_until(lambda: not ask("squeue", "-hs"))
    assert ask("squeue", "-ho", "%i %T") == f"{enclosing} RUNNING\n"


def test_an_enclosing_allocation_is_used_and_kept(slurm):
    slurm.run("salloc", "--nodes=3", *scene_command(use_enclosing_job))
    check_nothing_is_left(slurm)


def be_preempted():
    with allocate("slurm", 1) as allocation:
        hosts = attach_to_workers(workers=allocation.addresses, key_file=allocation.key_file)
        witness = hosts.spawn_procs().spawn("witness", Witness)
        job = witness.evaluate.call_one("os.environ['SLURM_JOB_ID']").get()
        ask("scancel", job)
        assert "SIGTERM" in hosts.preempted.get()
        assert witness.evaluate.call_one("1 + 1").get() == 2
        hosts.stop().get()


def test_a_cancelled_host_gives_notice_and_keeps_its_procs(slurm):
    slurm.run("env", "DANAUS_PREEMPTION_GRACE=10m", *scene_command(be_preempted))
    check_nothing_is_left(slurm)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_allocation_that_is_still_queued_ends_with_its_command(slurm, tmp_path, ending):
    slurm.run("sbatch", "--exclusive", "--nodes=4", "--wrap", "sleep infinity")
    others = slurm.jobs().keys()
    with Run(tmp_path / "run", *ON_SLURM, "--replicas", 3, within=slurm.command) as run:
        run.until(lambda: len(slurm.jobs()) == 4)
        os.killpg(run.process.pid, ending)
        run.finish(130 if ending == signal.SIGINT else -ending)
    if ending == signal.SIGKILL:
        wait_until(lambda: slurm.live_jobs().keys() == others)
    assert slurm.live_jobs().keys() == others


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--replicas", 6), "6 hosts are needed, and Slurm's cluster has 5 nodes"),
        (("--gpus", 3), "Requested node configuration is not available"),
        (("--on-option", "python=false"), " is over ("),
    ],
)
def test_a_run_that_gets_no_hosts_says_why_once(slurm, tmp_path, flags, reason):
    with Run(tmp_path / "run", *ON_SLURM, *flags, within=slurm.command) as run:
        run.finish(1)
    assert run.output.count(reason) == 1
    assert "Traceback" not in run.output
    check_nothing_is_left(slurm)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("replicas", "procs", "hosts_per_replica"),
    [(4, 8, 1), (2, 1, 2)],
    ids=["four replicas of eight procs", "replicas across two hosts"],
)
def test_training_goes_on_when_a_node_is_killed(
    slurm, tmp_path, replicas, procs, hosts_per_replica
):
    layout = ("--replicas", replicas, "--procs", procs, "--hosts-per-replica", hosts_per_replica)
    everyone = range(replicas)
    with Run(tmp_path / "run", *ON_SLURM, *layout, "--batch-size", 8, within=slurm.command) as run:
        run.wait_for("proc_started", role="trainer", replica=0, rank=procs * hosts_per_replica - 1)
        run.wait_for_commit(everyone)
        *kept, lost = dict.fromkeys(
            event["host"] for event in run.of("proc_started", role="trainer", replica=0)
        )

        # The one free node is held back until the others have shown that they train alone.
        slurm.run("scontrol", "update", "nodename=h5", "state=drain", "reason=held")
        slurm.kill_node(lost)
        run.wait_for_commit(everyone[1:])
        slurm.run("scontrol", "update", "nodename=h5", "state=resume")

        assert set(run.wait_for("replica_moved", replica=0)["hosts"]) == {*kept, "h5"}
        run.wait_for_commit(everyone)
        run.interrupt()
        run.finish(130)
    assert {event["replica"] for event in run.of("proc_failed", role="trainer")} == {0}
    assert not run.of("rollback")
    assert run.digest
    run.check_committed_once(in_flight=replicas)
    check_nothing_is_left(slurm)
