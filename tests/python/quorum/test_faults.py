"""Kills, freezes and deadlocks of real processes."""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import threading

import pytest

from danaus._collective import Group
from danaus.errors import AbortedError, ClosedError, FencedError, PeerError
from waiting import PATIENCE, wait_until

# Replica 1: commits one step, does as its second argument says, and then waits to be fenced.
REPLICA = """
import ctypes, os, signal, sys
from danaus._quorum import Member

signal.signal(signal.SIGINT, signal.default_int_handler)
member = Member(sys.argv[1], replica=1, incarnation=1, connect_timeout=None)
try:
    member.enter()
    member.vote(member.next_plan())
    member.next_plan()
    if sys.argv[2] == "fork" and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print("ready", flush=True)
    if sys.argv[2] == "deadlock":
        ctypes.PyDLL(None).pause()
    sys.stdin.readline()
    member.confirm()
except Exception as error:
    print(error, flush=True)
"""


@pytest.fixture
def pair(run, spawn, tmp_path):
    """A survivor here and a victim in another process, after one commit. The options apply from
    then on, under a second Lighthouse, so that no timeout can fire during the start."""

    def start(behaviour, **options):
        state_file = str(tmp_path / "state")
        run.serve(replicas=2, state_file=state_file)
        survivor, victim = run.connect(0), spawn("-c", REPLICA, run.address, behaviour)
        survivor.enter()
        run.commit([survivor])
        assert victim.stdout.readline() == "ready\n"
        if options:
            survivor.progress("busy")
            run.lighthouse.close()
            run.serve(replicas=2, state_file=state_file, **options)
        return survivor, victim

    return start


def test_a_sigkill_evicts_with_no_timeout_although_a_forked_child_lives_on(run, pair):
    survivor, victim = pair("fork")
    victim.kill()
    assert run.commit([survivor])[0].quorum_id == 2
    assert run.event("evicted")["reason"] == "died"


def test_a_deadlock_that_holds_the_gil_is_found_by_lack_of_progress(run, pair):
    survivor, _ = pair("deadlock", hang_timeout=0.2)
    evicted = run.event("evicted")
    assert (evicted["replica"], evicted["reason"]) == (1, "hang")
    assert run.commit([survivor])[0].commits == 2


def test_a_frozen_replica_is_fenced_when_it_wakes(run, pair, tmp_path):
    survivor, victim = pair("wait")
    victim.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, victim.pid, os.WSTOPPED)
    run.lighthouse.close()
    run.serve(replicas=2, state_file=str(tmp_path / "state"), heartbeat_timeout=0.3)
    assert run.commit([survivor])[0].commits == 2
    victim.send_signal(signal.SIGCONT)
    assert "evicted: silent" in victim.communicate("\n", PATIENCE)[0]


def test_a_death_aborts_a_collective_that_has_no_timeout(run):
    run.serve(replicas=2)
    with contextlib.closing(Group()) as group, contextlib.closing(Group()) as absent:
        survivor, victim = run.connect(0, abort_hook=group.abort_hook()), run.connect(1)
        survivor.enter()
        victim.enter()
        group.configure(survivor.next_plan(PATIENCE).epoch, [group.address, absent.address])
        work = group.barrier()
        victim.close(failed=True)
        with pytest.raises(AbortedError):
            work.wait()


def test_no_step_is_lost_or_repeated_when_the_lighthouse_is_killed(run, command, tmp_path):
    state_file = str(tmp_path / "state")
    members = [run.connect(replica) for replica in range(3)]
    taken = [[] for _ in members]

    def train(member, batches):
        member.enter(microbatches=1)
        plan = member.next_plan()
        while not plan.finished:
            member.vote(plan)
            voted, plan = plan, member.next_plan()
            if plan.commits > voted.commits:
                batches += voted.batches

    threads = [
        threading.Thread(target=train, args=pair, daemon=True)
        for pair in zip(members, taken, strict=True)
    ]
    for thread in threads:
        thread.start()
    printed = {}
    for _ in range(5):
        process, _ = command(
            *("--bind", run.address, "--min_replicas", 3, "--state-file", state_file, "--commits"),
            *("--heartbeat-timeout-ms", 10**9, "--hang-timeout-ms", 10**9),
        )
        goal = len(printed) + 20
        for line in process.stdout:
            if line.endswith("\n"):
                event = json.loads(line)
                assert printed.setdefault(event["number"], event) == event
            if len(printed) == goal:
                process.kill()
        assert process.wait() == -signal.SIGKILL

    run.serve(state_file=state_file).request_stop()
    for thread in threads:
        thread.join(PATIENCE)
    status = run.lighthouse.status()
    assert (status["term"], status["quorum_id"], status["finished"]) == (6, 1, "stopped")
    assert sorted(itertools.chain(*taken)) == list(range(3 * status["commits"]))
    assert list(printed) == list(range(1, len(printed) + 1))


def test_a_vote_cast_while_the_lighthouse_is_away_reaches_the_next(run, tmp_path):
    options = {"state_file": str(tmp_path / "state")}
    members = run.found(2, options)
    members[0].vote(members[0].next_plan())
    members[0].confirm(PATIENCE)
    run.events("quorum")
    run.lighthouse.close()
    members[1].vote(members[1].next_plan())
    run.serve(**options)
    assert [(plan.commits, plan.epoch) for plan in run.plans(members)] == [(1, 1)] * 2
    assert run.event("commit")["number"] == 3


def test_a_lighthouse_with_no_state_file_cannot_take_over(run):
    (member,) = run.found(1)
    run.lighthouse.close()
    run.serve()
    with pytest.raises(FencedError, match="restarted without its latest state file"):
        member.confirm(PATIENCE)


def test_a_member_gives_up_on_a_lighthouse_that_never_comes(run):
    with pytest.raises(PeerError, match=f"no Lighthouse has answered at {run.address}"):
        run.connect(0, connect_timeout=0.05).latest()


def test_closing_ends_waits_in_other_threads(run):
    lighthouse, member = run.serve(), run.connect(0, ranks=2)
    for wait, close in [
        (member.latest, member.close),
        (lambda: lighthouse.events(after=2**62), lighthouse.close),
    ]:
        closer = threading.Thread(target=close)
        closer.start()
        with pytest.raises(ClosedError):
            wait()
        closer.join()


def test_a_signal_interrupts_a_wait(run, spawn):
    run.serve(replicas=2)
    process = spawn("-c", REPLICA, run.address, "wait")
    wait_until(lambda: run.lighthouse.status()["joiners"])
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == -signal.SIGINT


def test_members_that_come_and_go_leave_nothing_open(run):
    (veteran,) = run.found(1)
    before = len(os.listdir("/proc/self/fd"))
    for incarnation in range(1, 101):
        member = run.connect(1, incarnation)
        member.enter(at_once=True)
        member.next_plan(PATIENCE)
        member.close(failed=incarnation % 2)
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before, "descriptors to close")
    wait_until(lambda: run.lighthouse.status()["members"] == [0])
    assert run.commit([veteran])[0].commits == 1


def test_garbage_and_idle_connections_do_not_stop_commits(run):
    members = run.found(2)
    host, port = run.address.split(":")
    with contextlib.ExitStack() as stack:
        garbage, *idle = [
            stack.enter_context(socket.create_connection((host, int(port)))) for _ in range(20)
        ]
        idle[0].sendall(b"\x16\x03\x01\x3f\xff")
        garbage.sendall(b"GET /status HTTP/1.1\r\n\r\n")
        assert select.select([garbage], [], [], PATIENCE)[0]
        assert run.commit(members)[0].commits == 1
