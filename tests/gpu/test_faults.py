"""Real processes, on the stand-ins, through what goes wrong with a collective library."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rigging import NEWEST, rigged
from running import die_with_parent
from waiting import PATIENCE, wait_until


class Member:
    """Gives 2 ** gpu to each sum."""

    def __init__(self, gpu, env):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("member.py"), str(gpu)],
            env=os.environ | env,
            text=True,
            preexec_fn=die_with_parent,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.process.stderr.read()
        return json.loads(answer)


class Crew:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._epoch = folder, stack, 0

    def hire(self, version, gpus, **more):
        env = rigged(version, self._folder, **{"DANAUS_ABORT_TIMEOUT": "600"} | more)
        members = [Member(gpu, env) for gpu in gpus]
        for member in members:
            self._stack.enter_context(member.process)
            self._stack.callback(member.process.kill)
        return members

    def regroup(self, members, which=0):
        self._epoch += 1
        addresses = each(members, f"groups[{which}].address")
        each(members, f"groups[{which}].configure({self._epoch}, {addresses})")

    def add_up(self, members, which=0):
        """In a new epoch."""
        self.regroup(members, which)
        each(members, f"start({which})")
        return each(members, f"finish({which})")


def each(members, expression):
    return [member(expression) for member in members]


def stall_in_a_kernel(members, groups=1):
    each(members, "word('kernels_stall', 1)")
    for which in range(groups):
        each(members, f"start({which})")
    wait_until(lambda: set(each(members, "word('kernels')")) == {groups})


@pytest.fixture
def crew(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Crew(tmp_path, stack)


@pytest.mark.parametrize("version", NEWEST)
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_reduce_again_after_a_fault_inside_a_kernel(crew, version, fault):
    members = *survivors, victim = crew.hire(version, range(3))
    assert crew.add_up(members) == [[7, "direct"]] * 3
    stall_in_a_kernel(members)
    victim.process.send_signal(fault)
    if fault == signal.SIGSTOP:
        # As the Lighthouse would, once it misses the heartbeats. The other hears from this one.
        survivors[0]("groups[0].abort()")
    for error in each(survivors, "finish()"):
        assert error.startswith(("PeerError", "AbortedError"))
    assert each(survivors, "word('kernels')") == [0, 0]
    each(survivors, "word('kernels_stall', 0)")
    assert crew.add_up(survivors) == [[3, "direct"]] * 2


@pytest.mark.parametrize(("version", "shrinks"), [("cuda-13", 1), ("hip-7", 1), ("hip-5", 0)])
def test_a_communicator_is_kept_shrunk_or_made_anew(crew, version, shrinks):
    *members, joiner = crew.hire(version, range(4))
    first, victim, last = members
    counts = "word('inits'), word('shrinks')"
    crew.add_up(members)
    assert crew.add_up(members) == [[7, "direct"]] * 3
    assert first(counts) == [1, 0]

    victim.process.kill()
    last("start()")
    assert last("finish()").startswith("PeerError")
    assert crew.add_up([first, last]) == [[5, "direct"]] * 2
    assert last(counts) == [2 - shrinks, shrinks]

    assert crew.add_up([first, joiner, last]) == [[13, "direct"]] * 3
    assert crew.add_up([last, first]) == [[5, "direct"]] * 2
    assert last(counts) == [4 - shrinks, shrinks]


def test_members_on_other_hosts(crew):
    """The cards and the news of a death go over TCP, as does the data once two share a GPU."""
    members = [
        crew.hire("hip-7", [gpu], DANAUS_HOST_ID=f"host {i}", DANAUS_INTERFACE="127.0.0.1")[0]
        for i, gpu in enumerate([0, 1, 2, 0])
    ]
    first, second, victim, twin = members
    assert crew.add_up(members[:3]) == [[7, "direct"]] * 3
    stall_in_a_kernel(members[:3])
    victim.process.kill()
    assert all(isinstance(error, str) for error in each([first, second], "finish()"))
    assert crew.add_up([first, second, twin]) == [[4, "members 0 and 2 share a GPU"]] * 3
    assert first("sent_over_tcp()") > 1000


def test_a_timeout_gets_the_kernel_off_the_device(crew):
    (member,) = crew.hire("hip-7", [0])
    crew.regroup([member])
    member("groups[0].allreduce(given, results[0], scale=2, direct=True).wait()")
    member("setattr(groups[0], 'timeout', 0.05), word('kernels_stall', 1)")
    member("works.update({0: groups[0].allreduce(given, results[0], scale=2, direct=True)})")
    assert member("finish()").startswith("TimeoutError")
    assert member("word('kernels')") == 0


def test_a_failed_kernel_is_no_result(crew):
    members = crew.hire("cuda-13", range(2))
    members[0]("word('kernels_fail', 1)")
    error, _ = crew.add_up(members)
    assert error.startswith("AbortedError") and "nccl cannot go on" in error
    members[0]("word('kernels_fail', 0)")
    assert crew.add_up(members) == [[3, "direct"]] * 2


@pytest.mark.parametrize("version", NEWEST)
def test_an_abort_that_never_returns_ends_the_process(crew, version):
    (stuck,) = crew.hire(version, [0], DANAUS_ABORT_TIMEOUT="0.2")
    (healthy,) = crew.hire(version, [1])
    crew.add_up([stuck, healthy])
    stuck("word('abort_hangs', 1)")
    stall_in_a_kernel([stuck, healthy])
    healthy("groups[0].abort()")
    assert stuck.process.wait(PATIENCE) == 1
    assert "aborting a communicator has not returned in 0.2 s" in stuck.process.stderr.read()
    assert healthy("finish()").startswith("AbortedError")


def test_aborts_that_wait_for_each_other_run_side_by_side(crew):
    members = crew.hire("cuda-13", range(2))
    for which in range(2):
        crew.add_up(members, which)
    each(members, "word('abort_awaits_all_kernels', 1)")
    stall_in_a_kernel(members, groups=2)
    members[0]("groups[0].abort(), groups[1].abort()")
    for errors in each(members, "finish(0), finish(1)"):
        assert all(error.startswith("AbortedError") for error in errors)


def test_an_abort_that_is_stuck_aborts_the_other_communicators(crew):
    (member,) = crew.hire("hip-7", [0], DANAUS_ABORT_TIMEOUT="4")
    (peer,) = crew.hire("hip-7", [1])
    for which in range(2):
        crew.add_up([member, peer], which)
    member("word('abort_awaits_all_kernels', 1)")
    stall_in_a_kernel([member, peer], groups=2)
    peer("groups[0].abort()")
    assert peer("finish(1)").startswith(("AbortedError", "PeerError"))
    print("finish(1)", file=member.process.stdin)
    said, last_words = member.process.communicate()
    # A machine that stalls may take the member past its whole deadline.
    assert "another communicator's abort" in said or "has not returned in 4 s" in last_words


def test_a_library_that_keeps_failing_is_given_up_on(crew):
    members = crew.hire("hip-7", range(2))
    members[1]("word('failing_inits', 1000)")
    for _ in range(3):
        assert all(error.startswith("AbortedError") for error in crew.add_up(members))
    assert crew.add_up(members) == [
        [3, "member 1 cannot use rccl"],
        [3, "rccl cannot connect: unhandled system error: as the stand-in was told"],
    ]


def test_each_detour_says_why(crew):
    first, twin = crew.hire("cuda-13", [1, 1])
    (blocking,) = crew.hire("cuda-13", [2], NCCL_COMM_BLOCKING="1")
    (amd,) = crew.hire("hip-7", [3])
    assert crew.add_up([first, twin]) == [[4, "members 0 and 1 share a GPU"]] * 2
    assert "NCCL_COMM_BLOCKING" in crew.add_up([first, blocking])[1][1]
    assert crew.add_up([first, amd])[0] == [10, "member 1 has another version of nccl"]


def test_members_that_disagree_never_enter_the_library(crew):
    members = first, second = crew.hire("cuda-13", range(2))
    for call, complaint in [
        ("allreduce(given, results[0], op='max', direct=True)", "differ on its arguments"),
        ("broadcast(results[0], 0, direct=True)", "differ on the collective"),
        ("allreduce(None, array('f', [0] * LENGTH))", "must be on all members"),
    ]:
        crew.regroup(members)
        first("start()")
        second(f"works.update({{0: groups[0].{call}}})")
        errors = each(members, "finish()")
        assert any(complaint in error or "called all" in error for error in errors), errors
    assert each(members, "word('inits')") == [0, 0]


def test_200_regroupings_leak_nothing(crew):
    members = crew.hire("hip-7", range(3))

    def churn(turns):
        for turn in range(turns):
            present = members[: 3 - turn % 2]
            members[0](f"word('failing_inits', {int(turn % 10 == 4)})")
            if turn % 10 == 8:
                crew.regroup(present)
                stall_in_a_kernel(present)
                present[-1]("groups[0].abort()")
                each(present, "finish(), word('kernels_stall', 0)")
            else:
                crew.add_up(present)
        assert crew.add_up(members) == [[7, "direct"]] * 3
        return members[0]("holdings()")

    # A link that is closing may count or not, but a leak would come twenty times at least.
    bounds = [held + 5 for held in churn(10)]
    churn(200)
    # The stand-in's threads end a moment after their work.
    wait_until(lambda: all(map(int.__le__, members[0]("holdings()"), bounds)), "no more is held")
