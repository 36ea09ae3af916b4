"""Who learns of each kind of failure, and what they are told."""

import atexit
import os
import signal
import socket
import sys
import threading

import pytest

import danaus.actor
from contract.helpers import Worker, fail
from contract.marks import danaus_only
from contract.programs import run_program
from contract.subject import ON_MONARCH
from danaus.actor import (
    Actor,
    ActorError,
    Channel,
    MeshFailure,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    send,
    this_host,
)
from danaus.config import configured
from waiting import wait_until


class Mortal(Worker):
    def __init__(self, journal, error=None):
        self.journal = journal
        if error:
            raise error

    @endpoint(explicit_response_port=True)
    def with_port(self, port, error):
        raise error

    def __cleanup__(self, exc):
        self.journal.write("cleanup" if exc is None else f"cleanup, fatal: {'fatal' in str(exc)}")


def assert_dead(actor):
    with pytest.raises(SupervisionError):
        actor.pid.call().get()


def test_a_supervision_error_is_a_runtime_error_and_a_failure_is_no_exception():
    assert issubclass(SupervisionError, RuntimeError)
    assert not issubclass(SupervisionError, ActorError)
    assert not issubclass(MeshFailure, BaseException)


@pytest.mark.parametrize("adverb", ["broadcast", "send"])
def test_an_exception_with_nobody_to_tell_kills_the_actor(new_procs, faults, journal, adverb):
    actor = new_procs().spawn("mortal", Mortal, journal)
    if adverb == "send":
        send(actor.run, (fail, KeyError("fatal")), {})
    else:
        actor.run.broadcast(fail, KeyError("fatal"))
    assert "fatal" in faults.take()[0].report()
    assert_dead(actor)
    journal.wait_for("cleanup, fatal: True")


def test_an_exception_that_escapes_an_explicit_port_kills_the_actor(new_procs, faults, journal):
    actor = new_procs().spawn("mortal", Mortal, journal)
    with pytest.raises(SupervisionError, match="fatal"):
        actor.with_port.call_one(KeyError("fatal")).get()
    assert "fatal" in faults.take()[0].report()


def test_so_does_one_from_a_concurrent_body(new_procs, faults):
    class Concurrent(Actor):
        @concurrent_endpoint(explicit_response_port=True)
        async def with_port(self, port):
            raise KeyError("fatal")

    with pytest.raises(SupervisionError):
        new_procs().spawn("concurrent", Concurrent).with_port.call_one().get()
    assert "fatal" in faults.take()[0].report()


def test_a_base_exception_kills_the_actor(new_procs, faults, journal):
    actor = new_procs().spawn("mortal", Mortal, journal)
    with pytest.raises(SupervisionError, match="fatal"):
        actor.run.call_one(fail, BaseException("fatal")).get()
    assert "fatal" in faults.take()[0].report()


def test_an_exception_in_init_is_reported_for_each_rank(new_procs, faults, journal):
    procs = new_procs({"gpus": 2})
    actors = procs.spawn("mortal", Mortal, journal, KeyError("stillborn"))
    assert all("stillborn" in failure.report() for failure in faults.take(2))
    assert_dead(actors)
    procs.stop().get()
    assert journal.lines() == []


@pytest.mark.parametrize(
    "end", [lambda: os._exit(3), lambda: os.kill(os.getpid(), signal.SIGKILL)], ids=["exit", "kill"]
)
def test_the_death_of_a_proc_ends_its_calls_without_cleanup(new_procs, faults, journal, end):
    procs = new_procs()
    actor = procs.spawn("mortal", Mortal, journal)
    actor.pid.call_one().get()
    with pytest.raises(SupervisionError):
        actor.run.call_one(end).get()
    faults.take()
    assert_dead(actor)
    assert procs.stop().get() is None
    assert journal.lines() == []


def test_the_death_of_a_member_ends_a_call_early(new_procs, faults, gate):
    actors = new_procs({"gpus": 2}).spawn("workers", Worker)
    with pytest.raises(SupervisionError):
        actors.run.call(lambda: fail(BaseException()) if current_rank().rank else gate.wait()).get()
    faults.take()
    gate.open()


def test_health_is_per_rank_and_per_actor(new_procs, faults):
    procs = new_procs({"gpus": 2})
    actors, neighbours = procs.spawn("actors", Worker), procs.spawn("neighbours", Worker)
    neighbours.pid.call().get()
    actors.slice(gpus=1).run.broadcast(fail, KeyError("fatal"))
    faults.take()
    assert_dead(actors)
    assert_dead(actors.slice(gpus=1))
    assert actors.slice(gpus=0).run.call_one(int).get() == 0
    assert neighbours.run.call(int).get().values() == [0, 0]
    assert new_procs().spawn("fresh", Worker).run.call_one(int).get() == 0


def test_a_holder_of_a_reference_gets_an_error_and_no_callback(new_procs, faults, proc, journal):
    class Holder(Worker):
        def __supervise__(self, failure):
            journal.write("called back")
            return True

    actor, holder = new_procs().spawn("mortal", Worker), proc.spawn("holder", Holder)

    def provoke():
        return [actor.run.call_one(fail, BaseException()).exception() for _ in range(2)]

    types = holder.run.call_one(lambda: [type(error).__name__ for error in provoke()]).get()
    assert types == ["SupervisionError"] * 2
    faults.take()
    assert journal.lines() == []


def test_what_a_failure_says(new_procs, faults):
    def explode():
        raise BaseException("the first cause")

    actors = new_procs({"gpus": 2}).spawn("doomed", Worker)
    error = actors.slice(gpus=1).run.call_one(explode).exception()
    (failure,) = faults.take()
    assert isinstance(failure, MeshFailure)
    assert not failure.mesh
    assert "doomed" in failure.mesh_name
    assert str(failure).startswith("MeshFailure(mesh_name=")
    assert "crashed_ranks=[1]" in str(failure)
    assert "the first cause" in str(failure)
    assert "doomed.run()" in str(error)
    # Monarch's attribute cannot be read.
    assert ON_MONARCH or "doomed.run" in error.endpoint
    for account in (failure.report(), str(error)):
        assert "<root>.<contract.helpers.Worker doomed{'gpus': 1/2}>" in account
        assert "in explode" in account
        assert "the first cause" in account


@danaus_only("gives neither the pid nor the end of stderr by default")
def test_a_report_of_a_crash_has_the_host_pid_signal_and_last_words(new_procs, faults):
    def crash():
        print("last words", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    actor = new_procs().spawn("crashing", Worker)
    host, pid = actor.run.call_one(lambda: (socket.gethostname(), os.getpid())).get()
    actor.run.broadcast(crash)
    report = faults.take()[0].report()
    for part in (host, str(pid), "SIGKILL", "last words"):
        assert part in report


@pytest.mark.parametrize("verb", ["abort", "kill"])
@pytest.mark.parametrize(("args", "expected"), [(("a bad batch",), "a bad batch"), ((), "reason")])
def test_an_actor_may_fail_itself(new_procs, faults, verb, args, expected):
    actor = new_procs().spawn("worker", Worker)
    actor.run.broadcast(lambda: getattr(context().actor_instance, verb)(*args))
    assert expected in faults.take()[0].report()
    assert_dead(actor)


@danaus_only("may drop the queue")
def test_an_actor_that_stops_itself_drains_its_queue(new_procs, gate, journal):
    def stop_when_more_is_queued():
        gate.wait()
        context().actor_instance.stop("done")

    procs = new_procs()
    actor, neighbour = procs.spawn("mortal", Mortal, journal), procs.spawn("neighbour", Worker)
    actor.pid.call_one().get()
    actor.run.broadcast(stop_when_more_is_queued)
    actor.run.broadcast(journal.write, "queued")
    neighbour.run.call_one(gate.open).get()
    journal.wait_for("cleanup")
    assert journal.lines() == ["queued", "cleanup"]
    assert_dead(actor)


@danaus_only("drops the errors of __cleanup__")
def test_a_cleanup_that_raises_is_reported(new_procs, faults):
    class Untidy(Worker):
        def __cleanup__(self, exc):
            raise KeyError("untidy")

    actor = new_procs().spawn("untidy", Untidy)
    actor.pid.call_one().get()
    actor.stop().exception()
    assert "untidy" in faults.take()[0].report()


@danaus_only("drops the errors of __cleanup__")
def test_a_cleanup_that_overruns_is_reported(new_procs, faults, gate):
    class Slow(Worker):
        def __cleanup__(self, exc):
            gate.wait()

    with configured(cleanup_timeout="50ms"):
        actor = new_procs().spawn("slow", Slow)
        actor.pid.call_one().get()
        actor.stop().exception()
    assert "slow" in faults.take()[0].mesh_name
    gate.open()


def port_of_a_stopped_actor(procs):
    opener = procs.spawn("opener", Worker)
    port = opener.run.call_one(lambda: Channel.open()[0]).get()
    opener.stop().get()
    return port


@pytest.mark.parametrize("handled", [True, False])
def test_a_sender_to_a_port_that_is_gone_is_told_and_lives(new_procs, journal, handled):
    class Sender(Worker):
        def _handle_undeliverable_message(self, message):
            described = (message.sender(), message.dest(), message.error_msg())
            journal.write(all(map(str, described)))
            return handled

    procs = new_procs()
    sender = procs.spawn("sender", Sender)
    sender.run.broadcast(lambda port: port.send("lost"), port_of_a_stopped_actor(procs))
    journal.wait_for("True")
    assert sender.run.call_one(int).get() == 0


def test_a_broadcast_that_cannot_be_delivered_fails_its_sender(new_procs, faults):
    procs = new_procs()
    sender, stopped = procs.spawn("sender", Worker), procs.spawn("stopped", Worker)
    stopped.stop().get()
    sender.run.broadcast(lambda: stopped.keep.broadcast("lost"))
    (failure,) = faults.take()
    assert "sender" in failure.mesh_name
    assert "undeliverable" in failure.report()


def test_a_port_may_drop_what_it_cannot_deliver(new_procs, journal):
    class Sender(Worker):
        def _handle_undeliverable_message(self, message):
            journal.write("returned")
            return True

    def send_twice(port):
        assert port.return_undeliverable is True
        port.return_undeliverable = False
        port.send("dropped")
        port.return_undeliverable = True
        port.send("returned")

    procs = new_procs()
    sender = procs.spawn("sender", Sender)
    sender.run.call_one(send_twice, port_of_a_stopped_actor(procs)).get()
    journal.wait_for("returned")
    sender.stop().get()
    assert journal.lines() == ["returned"]


def test_the_hook_runs_off_the_main_thread(new_procs, monkeypatch):
    threads = []
    monkeypatch.setattr(
        danaus.actor, "unhandled_fault_hook", lambda _: threads.append(threading.current_thread())
    )
    new_procs().spawn("worker", Worker).run.broadcast(fail, KeyError())
    assert wait_until(lambda: threads) != [threading.main_thread()]


def test_an_unhandled_fault_ends_the_program_though_the_error_is_caught(tmp_path):
    def program():
        atexit.register(print, "exit handler")
        actor = this_host().spawn_procs().spawn("worker", Worker)
        try:
            actor.run.call_one(fail, BaseException("the first cause")).exception()
            Channel.open()[1].recv().get()
        except KeyboardInterrupt:
            print("interrupted")
            raise

    result = run_program(program, tmp_path, status=-signal.SIGINT if ON_MONARCH else 1)
    assert result.stdout == "interrupted\nexit handler\n"
    assert "the first cause" in result.stderr
