"""A failed part is restarted by the policy, and the others never notice."""

import os
import signal
import threading

import pytest

from contract.helpers import Worker, fail, is_running, wait_for_exit
from danaus.actor import Actor, ActorError, SupervisionError, context, endpoint, this_host
from danaus.supervisor import Life, RestartPolicy, supervise
from waiting import wait_until

AT_ONCE = {"backoff": 0}


class Mortal(Worker):
    def __init__(self, life):
        self.life = life

    @endpoint
    def whoami(self, fatal_to=(), blow=None):
        """The first rank of those lives takes the blow, and their other ranks never return."""
        if (self.life.part, self.life.incarnation) in fatal_to:
            if context().actor_instance.rank.rank == 0:
                (blow or die)()
            threading.Event().wait()
        return self.life.part, self.life.incarnation, os.getpid()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def start_one(life):
    return this_host().spawn_procs().spawn("mortal", Mortal, life)


def ask(*arguments):
    return lambda actors: actors.whoami.call_one(*arguments)


def deaths(mesh, count):
    wait_until(lambda: len(mesh.deaths().get()) >= count, f"{count} deaths")
    return mesh.deaths().get()


@pytest.fixture
def new_mesh(faults):
    meshes = []

    def make(start=start_one, parts=1, **policy):
        meshes.append(supervise("mortals", start, parts, RestartPolicy(**AT_ONCE | policy)))
        return meshes[-1]

    yield make
    for mesh in meshes:
        mesh.stop().exception()


def test_a_death_restarts_all_of_its_part_and_none_of_the_others(new_mesh):
    def start(life):
        return this_host().spawn_procs({"gpus": 2}).spawn("mortal", Mortal, life)

    def whoami(part, *arguments):
        return list(mesh.call(lambda actors: actors.whoami.call(*arguments), part).get().values())

    mesh = new_mesh(start, parts=2)
    before = [whoami(part) for part in range(len(mesh))]
    assert [who[:2] for who in whoami(1, [(1, 1)])] == [(1, 2), (1, 2)]
    assert whoami(0) == before[0]
    assert not any(is_running(pid) for *_, pid in before[1])
    (death,) = mesh.deaths().get()
    assert (death.life, death.given_up) == (Life(1, 1), False)
    assert (death.failure.signal, death.failure.pid) == (signal.SIGKILL, before[1][0][2])
    pids = [pid for part in range(2) for *_, pid in whoami(part)]
    mesh.stop().get()
    wait_for_exit(pids)
    with pytest.raises(SupervisionError, match="stopped"):
        whoami(0)


def test_a_part_is_restarted_with_no_call_under_way(new_mesh):
    mesh = new_mesh()
    mesh.part(0).get().run.broadcast(fail, KeyError("the cause"))
    assert deaths(mesh, 1)[0].failure.cause == "run raised KeyError: 'the cause'"
    assert mesh.part(0).get().whoami.call_one().get()[:2] == (0, 2)


def test_parts_take_turns_and_those_that_are_left_do_the_work_of_one_given_up(new_mesh):
    mesh = new_mesh(parts=3, max_restarts=1, min_parts=2)
    for part in range(3):
        mesh.part(part).get()
    assert [mesh.call(ask()).get()[0] for _ in range(6)] == [0, 1, 2] * 2
    assert mesh.call(ask([(0, 1)])).get()[:2] == (1, 1)
    with pytest.raises(SupervisionError, match=r"(?s)SIGKILL.*Part 0 of mortals was given up"):
        mesh.call(ask([(0, 2)]), 0).get()
    assert [death.given_up for death in mesh.deaths().get()] == [False, True]
    assert {mesh.call(ask()).get()[:2] for _ in range(4)} == {(1, 1), (2, 1)}


def test_with_too_few_parts_left_the_owner_hears_the_first_cause_once(new_mesh, faults):
    mesh = new_mesh(parts=2, max_restarts=2)
    survivor = mesh.call(ask(), 1).get()[2]
    with pytest.raises(SupervisionError, match="given up after 3 failure"):
        mesh.call(ask([(0, 1), (0, 2), (0, 3)]), 0).get()
    (failure,) = faults.take()
    assert (failure.mesh_name, failure.signal) == ("mortals", signal.SIGKILL)
    wait_for_exit([survivor])


def test_with_every_part_given_up_no_call_waits(new_mesh):
    mesh = new_mesh(max_restarts=0, min_parts=0)
    with pytest.raises(SupervisionError, match="given up"):
        mesh.call(ask([(0, 1)])).get()


def test_failures_outside_the_window_are_forgiven(new_mesh):
    mesh = new_mesh(max_restarts=1, within=0)
    assert mesh.call(ask([(0, 1), (0, 2), (0, 3)])).get()[:2] == (0, 4)


def test_a_bad_start_is_a_failure_and_leaves_nothing(new_mesh, journal):
    class Stillborn(Mortal):
        def __init__(self):
            raise OSError("no device")

    async def start(life):
        procs = this_host().spawn_procs()
        journal.write((await procs.pids)[0])
        if life.incarnation == 1:
            raise LookupError("no host")
        if life.incarnation == 2:
            return procs
        if life.incarnation == 3:
            return procs.spawn("mortal", Stillborn)
        return procs.spawn("mortal", Mortal, life)

    mesh = new_mesh(start)
    assert mesh.call(ask()).get()[:2] == (0, 4)
    first, second, third = (death.failure.cause for death in mesh.deaths().get())
    assert first == "start raised LookupError: no host"
    assert "must return the actors" in second
    assert third == "__init__ raised OSError: no device"
    assert [is_running(pid) for pid in journal.lines()] == [False, False, False, True]


def test_a_start_that_ends_its_keeper_is_a_failure_too(new_mesh):
    def start(life):
        return start_one(life) if life.incarnation > 1 else fail(Fatal())

    class Fatal(BaseException):
        pass

    mesh = new_mesh(start)
    assert mesh.call(ask()).get()[:2] == (0, 2)
    assert "Fatal" in mesh.deaths().get()[0].failure.report()


def test_actors_on_procs_of_the_caller_are_restarted_there(new_mesh, new_procs):
    procs = new_procs()
    mesh = new_mesh(lambda life: procs.spawn("mortal", Mortal, life))
    assert mesh.call(ask([(0, 1)], lambda: fail(SystemExit()))).get() == (0, 2, *procs.pids.get())


def test_a_part_that_does_not_reply_in_time_is_restarted(new_mesh):
    mesh = new_mesh(max_restarts=None)
    pid = mesh.call(ask()).get()[2]
    os.kill(pid, signal.SIGSTOP)
    assert mesh.call(ask([(0, 1)]), timeout=1).get()[1] > 1
    assert mesh.deaths().get()[0].failure.cause == "a call had no reply within 1 s"
    assert not is_running(pid)


def test_a_part_that_has_stopped_itself_is_restarted(new_mesh, monkeypatch):
    monkeypatch.setattr("danaus.supervisor._notice_seconds", lambda: 0)
    mesh = new_mesh()
    mesh.call(lambda actors: actors.run.call_one(lambda: context().actor_instance.stop())).get()
    assert mesh.call(ask()).get()[:2] == (0, 2)


def test_a_copy_in_another_process_can_call_and_restart(new_mesh, new_procs):
    def use(mesh):
        mesh.restart(0, "it looks ill").get()
        return mesh.call(ask()).get()[:2]

    mesh = new_mesh()
    assert new_procs().spawn("user", Worker).run.call_one(use, mesh).get() == (0, 2)
    assert mesh.deaths().get()[0].failure.cause == "it looks ill"


def test_errors_that_are_not_the_parts_failure_reach_the_caller(new_mesh, new_procs):
    mesh, stranger = new_mesh(), new_procs().spawn("stranger", Worker)
    stranger.stop().get()
    with pytest.raises(ActorError, match="TimeoutError: its own"):
        mesh.call(lambda actors: actors.run.call_one(fail, TimeoutError("its own"))).get()
    with pytest.raises(SupervisionError, match="stranger"):
        mesh.call(lambda _: stranger.pid.call_one()).get()
    with pytest.raises(TypeError, match="must return the Future"):
        mesh.call(lambda actors: actors.pid.broadcast()).get()
    assert mesh.call(ask()).get()[:2] == (0, 1)


def test_the_parts_end_with_an_owner_that_is_killed(new_procs):
    class Owner(Actor):
        @endpoint
        def begin(self):
            return supervise("mortals", start_one).call(ask()).get()[2]

    procs = new_procs()
    pid = procs.spawn("owner", Owner).begin.call_one().get()
    procs.kill().get()
    wait_for_exit([pid])


def test_pauses_double_up_to_a_limit():
    policy = RestartPolicy(max_restarts=5, backoff=1, max_backoff=5)
    assert [policy.pause(failures) for failures in range(1, 7)] == [0, 1, 2, 4, 5, None]
    assert RestartPolicy(max_restarts=None).pause(10**6) == 30


def test_misuse_is_refused(new_mesh):
    for wrong in ({"max_restarts": -1}, {"within": float("nan")}, {"max_backoff": float("inf")}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            RestartPolicy(**wrong)
    with pytest.raises(ValueError, match="parts must be at least 1"):
        new_mesh(parts=0)
    with pytest.raises(ValueError, match="min_parts is 2"):
        new_mesh(min_parts=2)
    with pytest.raises(IndexError, match="no part 1"):
        new_mesh().part(1)
