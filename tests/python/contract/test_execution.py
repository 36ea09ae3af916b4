"""How actors are defined, and how they run their messages."""

import asyncio
import ctypes
import os
import sys
import threading
import warnings

import pytest

from contract.helpers import Worker
from contract.programs import run_program
from danaus.actor import (
    Actor,
    ActorError,
    concurrent_endpoint,
    context,
    endpoint,
    this_proc,
)


def test_only_an_actor_can_be_spawned(proc):
    with pytest.raises(ValueError):
        proc.spawn("plain", dict)


def test_endpoints_are_inherited_and_the_logger_is_named_after_the_class(proc):
    class Heir(Worker):
        @endpoint(instrument=False, propagate=None)
        def logger_name(self):
            return self.logger.name

    heir = proc.spawn("heir", Heir)
    assert heir.run.call_one(int).get() == 0
    assert heir.logger_name.call_one().get() == "Heir"


def test_sync_and_async_endpoints_do_not_mix(proc):
    class Mixed(Worker):
        @endpoint
        async def other(self): ...

    with pytest.raises(ValueError):
        proc.spawn("mixed", Mixed)


def test_cleanup_is_of_the_same_kind_as_the_endpoints(proc):
    class AsyncCleanup(Worker):
        async def __cleanup__(self, exc): ...

    class SyncCleanup(Actor):
        @endpoint
        async def work(self): ...

        def __cleanup__(self, exc): ...

    for mismatched in (AsyncCleanup, SyncCleanup):
        with pytest.raises(ValueError):
            proc.spawn("mismatched", mismatched)


def actor_with_endpoint(name):
    def method(self):
        return name

    method.__name__ = name
    return type("Named", (Actor,), {name: endpoint(method), "__module__": "__main__"})


@pytest.mark.parametrize(
    "name",
    ["stop", "slice", "split", "flatten", "rename", "size", "sizes", "extent", "initialized"],
)
def test_an_endpoint_cannot_take_a_name_of_the_mesh(proc, name):
    with pytest.raises(ValueError, match=name):
        proc.spawn("named", actor_with_endpoint(name))


@pytest.mark.parametrize("name", ["get", "name", "send", "list", "print", "value", "run", "shape"])
def test_other_names_are_free_for_endpoints(proc, name):
    named = proc.spawn("named", actor_with_endpoint(name))
    assert getattr(named, name).call_one().get() == name


def test_init_runs_first_and_may_spawn_and_send(proc, gate):
    class Parent(Worker):
        def __init__(self, first, *, second):
            gate.wait()
            child = this_proc().spawn("child", Worker)
            self.kept = [first, second, context().actor_instance.name]
            self.kept.append(child.run.call_one(int).get())

    parent = proc.spawn("parent", Parent, 1, second=2)
    parent.keep.broadcast("early")
    gate.open()
    assert parent.recall.call_one().get() == [1, 2, "parent", 0, "early"]


def test_an_async_actor_handles_one_message_at_a_time(proc):
    class Yielding(Actor):
        def __init__(self):
            self.events = []

        @endpoint
        async def work(self, number):
            self.events.append(number)
            await asyncio.sleep(0.01)
            self.events.append(number)
            return self.events

    actor = proc.spawn("yielding", Yielding)
    futures = [actor.work.call_one(number) for number in range(3)]
    assert futures[-1].get() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_actor_stays_on_one_thread_of_its_own(proc, is_async):
    class Threaded(Actor):
        def __init__(self):
            self.local = threading.local()
            self.local.thread = threading.get_ident()

        if is_async:

            @endpoint
            async def thread(self):
                return self.local.thread
        else:

            @endpoint
            def thread(self):
                return self.local.thread

    first, second = proc.spawn("first", Threaded), proc.spawn("second", Threaded)
    threads = [actor.thread.call_one().get() for actor in (first, first, second)]
    assert threads[0] == threads[1] != threads[2]


def test_actors_of_one_proc_run_concurrently_and_share_its_state(proc, gate):
    first, second = proc.spawn("first", Worker), proc.spawn("second", Worker)
    seen = first.run.call_one(lambda: gate.wait() or (os.environ["SHARED"], sys.shared))

    def share():
        os.environ["SHARED"] = sys.shared = "yes"
        gate.open()

    second.run.call_one(share).get()
    assert seen.get() == ("yes", "yes")


def test_a_sync_endpoint_sees_no_running_loop(proc):
    worker, other = proc.spawn("worker", Worker), proc.spawn("other", Worker)
    with pytest.raises(ActorError, match="no running event loop"):
        worker.run.call_one(asyncio.get_running_loop).get()

    def block():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            other.pid.call_one().get()
        return [str(warning.message) for warning in caught]

    assert worker.run.call_one(block).get() == []


def test_tasks_run_between_messages_and_are_cancelled_after_cleanup(proc, gate, journal):
    class Background(Actor):
        @endpoint
        async def start(self):
            self.task = asyncio.create_task(self.linger())

        async def linger(self):
            await gate.wait_async()
            try:
                journal.write(context().actor_instance.name)
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                journal.write("cancelled")

        async def __cleanup__(self, exc):
            journal.write("cleanup")

    actor = proc.spawn("background", Background)
    actor.start.call_one().get()
    gate.open()
    journal.wait_for("background")
    actor.stop().get()
    journal.wait_for("cancelled")
    assert journal.lines() == ["background", "cleanup", "cancelled"]


def test_an_actors_endless_thread_does_not_hold_up_exit(tmp_path):
    def program():
        def start_endless_thread():
            thread = threading.Thread(target=threading.Event().wait)
            thread.start()
            return threading.current_thread().daemon, thread.daemon

        worker = this_proc().spawn("worker", Worker)
        print(worker.run.call_one(start_endless_thread).get())

    assert run_program(program, tmp_path).stdout == "(True, True)\n"


def test_holding_the_gil_is_not_a_failure(proc):
    worker = proc.spawn("worker", Worker)
    # Calls through PyDLL keep the GIL.
    assert worker.run.call_one(lambda: ctypes.PyDLL(None).sleep(2)).get() == 0


def test_an_explicit_port_replies_later_from_any_thread(proc):
    class Deferring(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port, question):
            self.reply = lambda: port.send(question * 2)
            return "ignored"

        @endpoint
        def answer(self):
            threading.Thread(target=self.reply).start()

    actor = proc.spawn("deferring", Deferring)
    future = actor.ask.call_one(21)
    actor.answer.call_one().get()
    assert future.get() == 42


def test_an_explicit_port_raises_its_exception_unwrapped(proc):
    class Refusing(Actor):
        @endpoint(explicit_response_port=True)
        async def ask(self, port):
            port.exception(KeyError("refused"))

    with pytest.raises(KeyError, match="refused"):
        proc.spawn("refusing", Refusing).ask.call_one().get()


def test_concurrent_endpoint_takes_only_a_plain_async_function():
    def sync(self): ...

    async def stacked(self): ...

    for method in (sync, endpoint(stacked)):
        with pytest.raises(ValueError):
            concurrent_endpoint(method)


class Concurrent(Actor):
    def __init__(self, journal):
        self.journal = journal
        self.released = asyncio.Event()

    @concurrent_endpoint
    async def hold(self, label):
        try:
            self.journal.write(f"start {label}")
            await self.released.wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            self.journal.write(f"cancelled {label}")
            raise
        return label

    @endpoint
    async def release(self):
        self.released.set()

    @concurrent_endpoint
    async def refuse(self):
        raise KeyError("refused")

    @concurrent_endpoint(explicit_response_port=True)
    async def reply(self, port, value):
        port.send(value)

    async def __cleanup__(self, exc):
        self.journal.write(f"cleanup {exc}")


def test_concurrent_bodies_start_in_order_and_let_other_messages_by(proc, journal):
    actor = proc.spawn("concurrent", Concurrent, journal)
    futures = [actor.hold.call_one(number) for number in range(5)]
    journal.wait_for("start 4")
    actor.release.broadcast()
    assert [future.get() for future in futures] == list(range(5))
    assert journal.lines() == [f"start {number}" for number in range(5)]


def test_concurrent_bodies_report_errors_and_take_ports(proc, journal):
    actor = proc.spawn("concurrent", Concurrent, journal)
    with pytest.raises(ActorError, match="refused"):
        actor.refuse.call_one().get()
    assert actor.reply.call_one(7).get() == 7


def test_stop_cancels_and_awaits_concurrent_bodies_before_cleanup(proc, journal):
    actor = proc.spawn("concurrent", Concurrent, journal)
    actor.hold.broadcast("held")
    journal.wait_for("start held")
    actor.stop().get()
    assert journal.lines() == ["start held", "cancelled held", "cleanup None"]
