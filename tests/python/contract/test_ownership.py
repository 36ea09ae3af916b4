"""The supervision tree."""

import asyncio
import gc
import os
import pickle
import signal
from pathlib import Path

import pytest

from contract.helpers import Worker, fail, is_running, wait_for_exit
from contract.marks import danaus_only
from contract.programs import run_program
from danaus.actor import (
    Actor,
    SupervisionError,
    attach_to_workers,
    context,
    endpoint,
    this_host,
    this_proc,
)
from danaus.config import configure
from waiting import wait_until


class Family(Worker):
    """Spawns a line of descendants. `verdict` is what it does about a failure."""

    def __init__(self, journal, verdict=None):
        self.journal, self.verdict = journal, verdict
        self.name = context().actor_instance.name
        self.kept = []

    @endpoint
    def beget(self, name, procs=None, verdict=None):
        child = (procs or this_proc()).spawn(name, Family, self.journal, verdict)
        child.pid.call().get()
        return child

    def __supervise__(self, failure):
        self.kept.append(str(failure))
        self.journal.write(f"{self.name} is told")
        return fail(self.verdict) if isinstance(self.verdict, Exception) else self.verdict

    def __cleanup__(self, exc):
        self.journal.write(f"{self.name} cleans up")


def test_dropping_every_reference_stops_nothing(proc, journal):
    def spawn_and_drop():
        procs = this_host().spawn_procs()
        procs.spawn("dropped", Family, journal).pid.call_one().get()
        pid = procs.spawn("other", Worker).pid.call_one().get()
        del procs
        gc.collect()
        return pid

    owner = proc.spawn("owner", Worker)
    pid = owner.run.call_one(spawn_and_drop).get()
    assert is_running(pid)
    assert journal.lines() == []
    owner.stop().get()
    wait_for_exit([pid])


@pytest.mark.parametrize("ending", ["stop", "failure"])
def test_what_an_actor_owns_ends_first_even_on_borrowed_procs(
    new_procs, proc, journal, faults, ending
):
    parent = new_procs().spawn("parent", Family, journal)
    child = parent.beget.call_one("child", proc).get()
    child.beget.call_one("grandchild").get()
    if ending == "stop":
        parent.stop().get()
    else:
        parent.run.broadcast(fail, KeyError())
        faults.take()
    journal.wait_for("parent cleans up")
    assert journal.lines() == [f"{name} cleans up" for name in ("grandchild", "child", "parent")]
    assert proc.spawn("unharmed", Worker).run.call_one(int).get() == 0


def test_cleanup_can_call_what_the_actor_does_not_own(proc):
    other = proc.spawn("other", Worker)

    class Polite(Worker):
        def __cleanup__(self, exc):
            other.keep.call_one("goodbye").get()

    polite = proc.spawn("polite", Polite)
    polite.pid.call_one().get()
    polite.stop().get()
    assert other.recall.call_one().get() == ["goodbye"]


def test_the_spawner_is_told_once_for_each_rank_and_not_the_owner_of_the_procs(new_procs, journal):
    parent = new_procs().spawn("parent", Family, journal, True)
    children = parent.beget.call_one("child", new_procs({"gpus": 2})).get()
    children.run.broadcast(fail, KeyError("fatal"))
    wait_until(lambda: len(parent.recall.call_one().get()) >= 2)
    failures = parent.recall.call_one().get()
    assert sorted(text.split("crashed_ranks=")[1][:3] for text in failures) == ["[0]", "[1]"]


@pytest.mark.parametrize("verdict", [None, False, LookupError("a bug in the hook")], ids=repr)
def test_a_failure_that_is_not_handled_goes_up_with_its_cause(new_procs, journal, faults, verdict):
    parent = new_procs().spawn("parent", Family, journal, verdict)
    child, _ = (parent.beget.call_one(name).get() for name in ("child", "sibling"))
    child.run.broadcast(fail, KeyError("the first cause"))
    (failure,) = faults.take()
    assert "parent" in failure.mesh_name
    assert "the first cause" in failure.report()
    assert "Family child>" in failure.report()
    assert ("a bug in the hook" in failure.report()) == bool(verdict)
    journal.wait_for("sibling cleans up")
    with pytest.raises(SupervisionError):
        parent.pid.call_one().get()


def test_a_failure_passes_an_actor_with_no_hook_and_stops_at_one_that_handles_it(
    new_procs, journal
):
    class Grandparent(Family):
        @endpoint
        def start(self):
            parent = this_proc().spawn("parent", Worker)
            child = parent.run.call_one(lambda: this_proc().spawn("child", Worker)).get()
            child.run.broadcast(fail, KeyError("the first cause"))

    grandparent = new_procs().spawn("grandparent", Grandparent, journal, True)
    grandparent.start.call_one().get()
    (failure,) = wait_until(lambda: grandparent.recall.call_one().get())
    assert "the first cause" in failure


@pytest.mark.parametrize("hook_is_async", [False, True])
def test_the_hook_runs_while_an_async_endpoint_is_suspended(new_procs, hook_is_async):
    class Waiting(Actor):
        @endpoint
        async def wait_for_a_failure(self):
            self.told = asyncio.Event()
            this_proc().spawn("child", Worker).run.broadcast(fail, KeyError())
            await self.told.wait()
            return "told"

        if hook_is_async:

            async def __supervise__(self, failure):
                self.told.set()
                return True
        else:

            def __supervise__(self, failure):
                self.told.set()
                return True

    assert new_procs().spawn("waiting", Waiting).wait_for_a_failure.call_one().get() == "told"


def test_a_sync_actor_cannot_have_an_async_hook(proc):
    class Mixed(Worker):
        async def __supervise__(self, failure): ...

    with pytest.raises(ValueError):
        proc.spawn("mixed", Mixed)


@danaus_only("may run the hook later")
def test_after_a_failed_call_the_hook_runs_before_the_next_message(new_procs, journal):
    def provoke():
        child = this_proc().spawn("child", Worker)
        return type(child.run.call_one(fail, BaseException()).exception()).__name__

    parent = new_procs().spawn("parent", Family, journal, True)
    error, told = parent.run.call_one(provoke), parent.recall.call_one()
    assert error.get() == "SupervisionError"
    assert len(told.get()) == 1


def test_a_killed_client_takes_its_procs_with_it(tmp_path):
    def program():
        configure(mesh_orphan_timeout="2s")
        pid = this_host().spawn_procs().spawn("worker", Worker).pid.call_one().get()
        print(pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    wait_for_exit([int(run_program(program, tmp_path, status=-signal.SIGKILL).stdout)])


@danaus_only("runs no __cleanup__ then")
def test_a_killed_client_loses_its_actors_on_borrowed_procs(new_procs, journal, tmp_path):
    def program(pickled_procs, path):
        class Guest(Actor):
            @endpoint
            def greet(self): ...

            def __cleanup__(self, exc):
                Path(path).write_text("guest cleans up")

        if worker := os.environ.get("CONTRACT_WORKER"):
            attach_to_workers(workers=[worker]).initialized.get()
        pickle.loads(pickled_procs).spawn("guest", Guest).greet.call_one().get()
        os.kill(os.getpid(), signal.SIGKILL)

    procs = new_procs()
    constants = {"pickled_procs": pickle.dumps(procs), "path": str(journal.path)}
    run_program(program, tmp_path, status=-signal.SIGKILL, **constants)
    journal.wait_for("guest cleans up")
    assert procs.spawn("host", Worker).run.call_one(int).get() == 0
