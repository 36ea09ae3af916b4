"""Procs are forked from a template, and are still as good as new."""

import os
import random
import signal
import sys
import threading

import pytest

from contract.helpers import Worker, fail
from contract.programs import run_program
from danaus.actor import ActorError, current_rank, run_on_main_thread, this_host


def run(procs, function, *args):
    return procs.spawn("worker", Worker).run.call(function, *args).get().values()


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


def test_a_preload_is_imported_once_for_all_procs(new_procs, module):
    module("warm", "import os\nimported_by = os.getpid()")
    procs = new_procs({"gpus": 3}, preload=["warm"])
    importers = set(run(procs, lambda: sys.modules["warm"].imported_by))
    assert len(importers) == 1 and importers.isdisjoint(procs.pids.get())


def test_a_preload_that_a_fork_would_break_still_gives_procs(new_procs, module):
    module(
        "driver",
        "import threading\n"
        "thread = threading.Thread(target=threading.Event().wait, daemon=True)\n"
        "thread.start()",
    )
    procs = new_procs({"gpus": 3}, preload=["driver"])
    assert run(procs, lambda: sys.modules["driver"].thread.is_alive()) == [True] * 3


def test_forked_procs_have_their_own_random_numbers(new_procs):
    procs = new_procs({"gpus": 3}, preload=["numpy.random"])
    draws = run(procs, lambda: (random.random(), sys.modules["numpy.random"].random()))
    assert len({number for pair in draws for number in pair}) == 6


def test_each_spawn_gets_the_environment_and_directory_of_its_moment(
    new_procs, monkeypatch, tmp_path
):
    def look():
        return os.environ.get("FIRST"), os.environ.get("SECOND"), os.getcwd()

    assert run(new_procs(env={"FIRST": "1"}), look) == [("1", None, os.getcwd())]
    monkeypatch.setenv("SECOND", "2")
    monkeypatch.chdir(tmp_path)
    assert run(new_procs(), look) == [(None, "2", str(tmp_path))]


def test_a_variable_that_is_read_at_start_gets_a_template_of_its_own(new_procs):
    assert run(new_procs(env={"PYTHONOPTIMIZE": ""}), lambda: sys.flags.optimize) == [0]
    assert run(new_procs(env={"PYTHONOPTIMIZE": "1"}), lambda: sys.flags.optimize) == [1]


def test_log_dir_collects_each_procs_output(new_procs, tmp_path):
    for _ in range(2):
        procs = new_procs({"gpus": 2}, name="team/a", log_dir=tmp_path / "logs")
        run(procs, lambda: print("rank", current_rank().rank))
        procs.stop().get()
    assert (tmp_path / "logs/team_a.1.log").read_text() == "rank 1\n" * 2


def test_pids_are_in_rank_order(procs):
    assert procs.pids.get() == run(procs, os.getpid)


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"per_host": {"gpus": 0}}, ValueError, "at least 1"),
        ({"per_host": 8}, TypeError, "maps names to sizes"),
        ({"per_host": {"gpus": "8"}}, TypeError, "must be an int"),
        ({"name": 5}, TypeError, "name must be a string"),
        ({"proc_bind": {"cpus": "0"}}, TypeError, "a dict for each proc"),
        ({"bootstrap_command": "python"}, TypeError, "BootstrapCommand"),
        ({"preload": "torch"}, TypeError, "sequence"),
        ({"env": {"THREADS": 1}}, TypeError, "THREADS"),
        ({"env": {"A=B": "1"}}, ValueError, "A=B"),
        ({"bootstrap": 3}, TypeError, "callable"),
        ({"proc_bind": [{"cores": "0"}]}, ValueError, "cores"),
    ],
)
def test_bad_options_are_refused_in_the_caller(options, error, says):
    with pytest.raises(error, match=says):
        this_host().spawn_procs(**options)


def test_the_main_thread_runs_work_while_other_actors_start_and_answer(new_procs, gate, journal):
    def on_main():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        journal.write("running")
        gate.wait()
        return threading.current_thread().name, current_rank().rank

    procs = new_procs()
    worker = procs.spawn("worker", Worker)
    call = worker.run.call_one(run_on_main_thread, on_main)
    journal.wait_for("running")
    assert run(procs, int) == [0]
    gate.open()
    assert call.get() == ("MainThread", 0)
    with pytest.raises(ActorError, match="on main"):
        worker.run.call_one(run_on_main_thread, lambda: fail(ValueError("on main"))).get()


def looks_at_modules():
    worker = this_host().spawn_procs().spawn("worker", Worker)
    for loaded in (set(sys.modules), worker.run.call_one(lambda: set(sys.modules)).get()):
        assert not loaded & {"torch", "numpy", "opentelemetry", "rich", "typer"}


def test_neither_client_nor_proc_loads_a_heavy_library(tmp_path):
    run_program(looks_at_modules, tmp_path)


def test_a_python_that_was_built_for_an_old_c_library_will_do(tmp_path):
    def program():
        vars(os).pop("memfd_create", None)
        assert this_host().spawn_procs().initialized.get()

    run_program(program, tmp_path)
