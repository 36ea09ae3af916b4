"""Members that die, freeze, leave or disagree, and callers that get it wrong."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from danaus._collective import MAX_MEMBERS, Group
from danaus.errors import AbortedError, ClosedError, PeerError, ProtocolError
from waiting import PATIENCE, wait_until

PEER = """
import array, os, sys
from danaus._collective import Group

group = Group()
print(group.address, flush=True)
group.configure(1, [*sys.argv[2:], group.address])
ones = array.array("f", [1]) * 1_000_000
group.barrier().wait()
if sys.argv[1] == "fork" and not os.fork():
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
while sys.argv[1] == "reduce":
    group.allreduce(ones, array.array("f", ones), inline=True).wait()
sys.stdin.read()
"""


def regroup(groups, epoch):
    for group in groups:
        group.configure(epoch, [member.address for member in groups])


def sum_of_ones(groups):
    arrays = np.ones((len(groups), 100_000), "f4")
    for work in [group.allreduce(row, row) for group, row in zip(groups, arrays, strict=True)]:
        work.wait()
    return set(arrays.flat)


@pytest.fixture
def with_process(new_group, next_host):
    """Makes two members here, and a third in a process that does what it is told."""
    groups, started = [new_group(), new_group()], []

    def start(behaviour):
        addresses = [group.address for group in groups]
        next_host()
        command = [sys.executable, "-c", PEER, behaviour, *addresses]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        started.append(process)
        addresses.append(process.stdout.readline().strip())
        for group in groups:
            group.configure(1, addresses)
        for work in [group.barrier() for group in groups]:
            work.wait()
        return groups, process

    yield start
    for process in started:
        with process:
            process.kill()
    for group in groups:
        group.close()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_of_a_fault_inside_an_allreduce_keep_their_input(with_process, fault):
    groups, process = with_process("reduce")
    ones, outputs = np.ones(1_000_000, "f4"), np.empty((2, 1_000_000), "f4")

    def start():
        return [group.allreduce(ones, outputs[group.rank]) for group in groups]

    first, *_ = start(), start(), start()
    first[0].wait()
    process.send_signal(fault)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    start()  # The other process may have posted a round of this one.
    errors = set()
    for group, work in zip(groups, start(), strict=True):
        if fault == signal.SIGSTOP:
            group.abort(before=2)
        # One survivor may hear that the other gave up before it hears of the death.
        with pytest.raises((PeerError, AbortedError)) as failure:
            work.wait()
        errors.add(failure.type)
    assert (PeerError in errors) == (fault == signal.SIGKILL)
    assert (ones == 1).all()
    regroup(groups, 2)
    assert sum_of_ones(groups) == {2}


def test_a_death_is_seen_although_a_forked_child_lives_on(with_process):
    try:
        os.close(os.pidfd_open(os.getpid()))
    except OSError:
        pytest.skip("this kernel has no pidfds")
    groups, process = with_process("fork")
    assert process.stdout.readline() == "forked\n"
    work = groups[0].barrier()
    process.kill()
    with pytest.raises(PeerError, match=r"member 2 of epoch 1 .* is dead"):
        work.wait()


def test_a_member_that_was_gone_before_the_epoch_began(make_groups):
    first, second = make_groups(2)
    second.close()
    with pytest.raises(PeerError, match="member 1"):
        first.barrier().wait()


def test_what_a_member_sent_before_it_closed_still_arrives(make_groups):
    first, second = groups = make_groups(2)
    sum_of_ones(groups)
    first.send(b"farewell", 1).wait()
    first.close()
    message = bytearray(8)
    second.recv(message, 0).wait()
    assert message == b"farewell"
    with pytest.raises(PeerError, match="closed its group"):
        second.recv(message, 0).wait()


def test_a_timeout_names_who_is_missing_and_fails_the_rest_of_the_epoch(make_groups):
    first, second = groups = make_groups(2)
    first.timeout = 0.01
    for work in [first.barrier(), first.barrier()]:
        with pytest.raises(TimeoutError, match="waiting for member 1"):
            work.wait()
    second.barrier()
    with pytest.raises(AbortedError, match="member 0 abandoned epoch 1"):
        second.barrier().wait()
    first.timeout = PATIENCE
    regroup(groups, 2)
    assert sum_of_ones(groups) == {2}


def test_an_abort_reaches_an_epoch_that_is_yet_to_be_configured(make_groups):
    (group,) = make_groups(1)
    group.abort(before=3)
    regroup([group], 2)
    with pytest.raises(AbortedError):
        group.barrier().wait()
    regroup([group], 3)
    group.barrier().wait()


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (Group.abort, AbortedError),
        (lambda group: regroup([group], 2), AbortedError),
        (Group.close, ClosedError),
    ],
)
def test_pending_work_ends_with_its_epoch(make_groups, end, error):
    group, _ = make_groups(2)
    works = [group.recv(bytearray(1), 1), group.barrier(), group.barrier()]
    end(group)
    for work in works:
        with pytest.raises(error):
            work.wait()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda g: g.allreduce(None, np.ones(1 + g.rank)), "sum of 16 bytes of float64"),
        (lambda g: g.allreduce(None, np.ones(1), op=["min", "max"][g.rank]), "max of 8 bytes"),
        (lambda g: g.broadcast(np.ones(1), 0) if g.rank else g.barrier(), "called barrier"),
        (lambda g: g.broadcast(np.ones(1), g.rank), "differ on the root"),
        (lambda g: g.allreduce_tree([(0, 1, np.ones(1))], np.ones(1), 2), "leaf 0 is in two"),
        (lambda g: g.allreduce_tree([], np.ones(1), 2), "no member holds leaf 0"),
        (lambda g: g.alltoall(*[[bytearray(g.rank)] * 2] * 2), "which expects"),
    ],
)
def test_members_that_disagree_are_told_how(make_groups, call, complaint):
    for work in [call(group) for group in make_groups(2)]:
        with pytest.raises(ProtocolError, match=complaint):
            work.wait()


def test_a_message_of_another_size_or_tag_is_refused(make_groups):
    first, second = make_groups(2)
    first.send(b"abc", 1, tag=1)
    with pytest.raises(ProtocolError, match="sent 3 bytes with tag 1, where 3 with tag 2"):
        second.recv(bytearray(3), 0, tag=2).wait()


FLOATS = np.ones(8, "f4")


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda g: g.allreduce(FLOATS[:4], FLOATS), "16 bytes, and its output 32"),
        (lambda g: g.allreduce(FLOATS[:4], FLOATS[1:5]), "overlap"),
        (lambda g: g.allreduce(np.ones(8, "i4"), FLOATS), "both int32 and float32"),
        (lambda g: g.allreduce(None, np.ones(8, "i4"), op="avg"), "avg of int32"),
        (lambda g: g.allreduce(None, FLOATS, op="mean"), "no reduction 'mean'"),
        (lambda g: g.allreduce(None, FLOATS, weight=-1), "not negative"),
        (lambda g: g.allreduce(None, FLOATS, op="max", scale=2), "takes a scale"),
        (lambda g: g.allreduce(None, np.ones(8, ">f4")), "can be reduced"),
        (lambda g: g.allreduce(None, torch.ones(4, 4).t()), "not contiguous"),
        (lambda g: g.allreduce(None, torch.ones(4, device="meta")), "not on the CPU"),
        (lambda g: g.allreduce_quantized(None, FLOATS, residual=FLOATS[1:]), "8 elements"),
        (lambda g: g.allreduce_tree([(1, 3, FLOATS)], FLOATS, 4), "not a subtree"),
        (lambda g: g.allgather(FLOATS, [FLOATS]), "2 outputs, not 1"),
        (lambda g: g.broadcast(FLOATS, -1), "no member -1"),
        (lambda g: g.send(FLOATS, 0), "is this one"),
        (lambda g: g.configure(1, [g.address]), "cannot follow epoch 1"),
        (lambda g: g.configure(2, ["other"]), "not among the members"),
        (lambda g: g.configure(2, [g.address] * 2), "twice"),
        (lambda g: g.configure(2, [g.address, "x" * 200]), "not the address"),
        (lambda g: g.configure(2, ["x"] * (MAX_MEMBERS + 1)), "at most 64 members"),
        (lambda g: Group().barrier(), "until it is configured"),
    ],
)
@pytest.mark.parametrize("next_host", ["one-host"], indirect=True)
def test_bad_arguments_raise_at_once_and_spoil_nothing(make_groups, call, complaint):
    groups = make_groups(2)
    with pytest.raises(ValueError, match=complaint):
        call(groups[0])
    assert sum_of_ones(groups) == {2}


def test_arrays_live_as_long_as_their_work_runs_and_no_longer(make_groups):
    first, second = make_groups(2)
    array = np.ones(8)
    alive = weakref.ref(array)
    first.allreduce(array, array)
    del array
    assert alive() is not None
    second.allreduce(None, np.ones(8))
    for work in [first.barrier(), second.barrier()]:
        work.wait()
    first.barrier()
    assert alive() is None


@pytest.mark.parametrize("inline", [False, True])
def test_a_signal_handler_can_end_a_wait(make_groups, inline):
    class Interrupted(Exception):
        pass

    def interrupt(*_):
        raise Interrupted

    first, second = make_groups(2)

    def signal_once_waiting():
        second.barrier().wait()
        signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, interrupt)
    thread = threading.Thread(target=signal_once_waiting)
    thread.start()
    try:
        with pytest.raises(Interrupted):
            while True:
                first.barrier(inline=inline).wait()
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_disturb_the_group(make_groups):
    groups = make_groups(2)
    sum_of_ones(groups)
    if not (child := os.fork()):
        try:
            groups[0].abort()
            groups[0].close()
            groups[0].barrier().wait()
        finally:
            os._exit(0 if isinstance(sys.exception(), ClosedError) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert sum_of_ones(groups) == {2}


@pytest.mark.parametrize("next_host", ["one-host", "mixed-in-the-clear"], indirect=True)
def test_regrouping_leaks_nothing(make_groups, new_group):
    def held():
        threads = len(os.listdir("/proc/self/task"))
        boards = Path("/proc/self/maps").read_text().count("danaus-collective")
        return len(os.listdir("/proc/self/fd")), threads, boards

    gc.collect()
    veterans = make_groups(2)
    sum_of_ones(veterans)
    before = held()
    for epoch in range(2, 202):
        newcomer = new_group()
        regroup([*veterans, newcomer], epoch)
        if epoch % 2:
            assert sum_of_ones([*veterans, newcomer]) == {3}
        else:
            veterans[0].barrier()
        del newcomer
    regroup(veterans, 202)
    sum_of_ones(veterans)
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
