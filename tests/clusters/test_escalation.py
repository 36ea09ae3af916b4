"""A replica restarts in place while it can, and moves when its host is lost, leaving or bad."""

import json
import signal
import socket
from pathlib import Path

import psutil
import pytest

from by_hand import Workers
from danaus.replicas.faults import KINDS
from running import ENDLESS, QUICK, Run, clean_digest, gated, is_gone, train
from waiting import PATIENCE, wait_until

pytestmark = pytest.mark.timeout(1200)

EXACT = ("--exact", "--microbatches", 4, *QUICK)
# No host is given up on a machine that merely stalls.
PATIENT = ("--host-timeout", "10m")


@pytest.fixture
def workers(tmp_path):
    with Workers(tmp_path) as started:
        yield started


def hosts(*addresses):
    return ("--hosts", ",".join(addresses), *PATIENT)


def test_every_kind_of_fault_across_hosts_changes_no_bit(tmp_path):
    faults = ("--fault", ",".join(KINDS), "--fault-every", "50ms", "--max-faults", len(KINDS))
    hangs = ("--hang-timeout", "4s", "--checkpoint-every", 2)
    with Run(tmp_path / "run", "--replicas", 3, *EXACT, *ENDLESS, *faults, *hangs) as run:
        for kind in KINDS:
            run.wait_for("fault_injected", kind=kind)
        for fault in run.of("fault_injected"):
            run.wait_for_failure_after(fault)
        victim = run.wait_for("fault_injected", kind="host")["replica"]
        moved = run.wait_for("replica_moved", replica=victim)
        run.wait_for_commit([0, 1, 2])
        family = run.family()
        run.interrupt()
        run.finish(130)
    assert run.wait_for("host_lost")["address"] not in moved["addresses"]
    assert run.of("proc_failed", role="agent")
    wait_until(lambda: all(map(is_gone, family)))
    run.check_committed_once()
    assert run.digest == clean_digest(tmp_path, run.summary["steps"], *EXACT)


def test_a_replica_follows_its_hosts_fate(tmp_path, workers):
    """One run, since each host's first start is slow."""
    first, second, spare = (workers.start() for _ in range(3))
    flags = (*hosts(first, second, spare), "--spares", 1, "--replicas", 2, *QUICK, *ENDLESS)
    with Run(tmp_path / "run", *flags, env=workers.env) as run:
        run.wait_for_commit([0, 1])

        # A notice: it leaves after a commit, and nothing counts as a failure.
        workers.processes[second].send_signal(signal.SIGTERM)
        assert run.wait_for("replica_moved", replica=1)["addresses"] == [spare]
        run.wait_for_commit([0, 1])
        assert run.of("host_preempted", address=second)
        assert run.of("replica_left", replica=1)
        assert not run.of("proc_failed")
        assert workers.processes[second].wait(PATIENCE) == 0

        # The agent alone: the worker starts another, and the replica restarts in place.
        agents = {event["pid"] for event in run.of("proc_started", role="agent")}
        children = psutil.Process(workers.processes[spare].pid).children()
        (agent,) = (child for child in children if child.pid in agents)
        agent.kill()
        assert "host agent" in run.wait_for("proc_failed", role="trainer", replica=1)["cause"]
        run.wait_for_commit([0, 1])
        assert len(run.of("replica_moved")) == 1

        # The worker, with no spare left: the other trains alone until a worker is back.
        workers.processes[spare].kill()
        run.wait_for("replica_waiting", replica=1)
        assert spare in run.wait_for("host_lost")["address"]
        run.wait_for_commit([0])

        # The last holder's host: it saves, and stays until another holds the state.
        workers.processes[first].send_signal(signal.SIGTERM)
        run.wait_for("checkpoint")
        run.wait_for_commit([0])
        workers.start(second)
        run.wait_for("replica_left", replica=0)
        run.wait_for_commit([1])

        run.interrupt()
        run.finish(130)
    assert not run.of("rollback")
    run.check_committed_once(in_flight=2)


def test_a_replica_leaves_a_host_where_it_keeps_failing(tmp_path, workers):
    (tmp_path / "spoil-bad").touch()
    good, bad, spare = (
        workers.start(env=gated(tmp_path) | {"GATED_HOST": name}) for name in ("a", "bad", "c")
    )
    flags = (*hosts(good, bad, spare), "--spares", 1, "--replicas", 2, "--steps", 5, *QUICK)
    run = train(tmp_path / "run", *flags, env=workers.env)
    assert len(run.of("proc_failed", replica=1)) == 5
    assert "refused start 1" in run.wait_for("host_retired", address=bad)["cause"]
    assert run.wait_for("replica_moved", replica=1)["addresses"] == [spare]
    assert not run.of("given_up")
    assert len(run.summary["weights_sha256"]) == 2


def test_a_script_spans_hosts_with_torchruns_variables(tmp_path, workers):
    script = Path(__file__).with_name("spanning_script.py")
    flags = (*hosts(workers.start(), workers.start()), "--hosts-per-replica", 2, "--procs", 2)
    run = train(
        tmp_path / "run",
        *(*flags, "--replicas", 1, "--compat", script, tmp_path),
        command="launch",
        env=workers.env,
    )
    seen = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(4)]
    assert [(each["GROUP_RANK"], each["LOCAL_RANK"]) for each in seen] == [
        ("0", "0"),
        ("0", "1"),
        ("1", "0"),
        ("1", "1"),
    ]
    sizes = {(each["WORLD_SIZE"], each["LOCAL_WORLD_SIZE"], each["sum"]) for each in seen}
    assert sizes == {("4", "2", 0 + 1 + 2 + 3)}
    assert len(run.of("proc_started", role="agent")) == 3


def test_a_script_that_saves_at_a_notice_goes_on_when_a_host_is_back(tmp_path, workers):
    script = Path(__file__).with_name("saving_script.py")
    address = workers.start()
    flags = (*hosts(address), "--replicas", 1, "--join-timeout", "10m", script, tmp_path)
    with Run(tmp_path / "run", *flags, command="launch", env=workers.env) as run:
        run.wait_for("commit")
        workers.processes[address].send_signal(signal.SIGTERM)
        run.wait_for("replica_waiting")
        assert workers.processes[address].wait(PATIENCE) == 0
        workers.start(address)
        run.finish(0)
    assert [event["incarnation"] for event in run.of("replica_finished")] == [2]
    assert not run.of("proc_failed")


def test_a_run_ends_when_no_host_is_left(tmp_path, workers):
    script = tmp_path / "wait.py"
    script.write_text("import time; time.sleep(3600)")
    address = workers.start()
    flags = (*hosts(address), "--replicas", 1, "--join-timeout", "1s", script)
    with Run(tmp_path / "run", *flags, command="launch", env=workers.env) as run:
        run.wait_for("proc_started", role="trainer")
        workers.processes[address].kill()
        run.finish(1)
    assert f"too few hosts are left: the host {socket.gethostname()} ({address})" in run.output


def test_an_unreachable_worker_is_named(tmp_path, workers):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        env = workers.env | {"DANAUS_MESH_ATTACH_CONFIG_TIMEOUT": "1s"}
        run = train(tmp_path / "run", *hosts(address), *QUICK, env=env, status=1)
    (complaint,) = (line for line in run.output.splitlines() if line.startswith("danaus:"))
    assert address in complaint
    assert "refused" in complaint


def test_a_worker_with_another_key_is_named(tmp_path, workers):
    address = workers.start()
    env = {"DANAUS_KEY_FILE": str(tmp_path / "other-key")}
    run = train(tmp_path / "run", *hosts(address), *QUICK, env=env, status=1)
    assert address.removeprefix("tcp://") in run.output
    assert "key" in run.output
    assert not run.of("proc_started", role="trainer")
