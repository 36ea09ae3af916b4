"""Meshes of hosts, procs and actors: starting and stopping them."""

import asyncio
import atexit
import os
import pickle
import sys
import threading

import pytest

from contract.helpers import Worker, fail, wait_for_exit
from contract.marks import danaus_only
from contract.programs import run_program
from danaus.actor import (
    ActorError,
    ChannelTransport,
    ProcId,
    SupervisionError,
    Uid,
    default_bootstrap_cmd,
    enable_transport,
    shutdown_context,
    this_host,
    this_proc,
)


def ask(procs, question, *args):
    return procs.spawn("asked", Worker).run.call(question, *args).get().values()


def test_one_proc_a_host_by_default(new_procs):
    procs = new_procs(name="named")
    assert procs.sizes == {}
    assert procs.initialized.get() is True
    assert procs.host_mesh == this_host()


def test_host_dimensions_come_first_and_cannot_be_reused():
    hosts = this_host().flatten("hosts")
    with pytest.raises(ValueError):
        hosts.spawn_procs({"hosts": 2})
    procs = hosts.spawn_procs({"gpus": 1})
    assert list(procs.sizes) == ["hosts", "gpus"]
    procs.stop().get()


def test_only_a_single_proc_has_a_host_mesh(procs):
    with pytest.raises(NotImplementedError):
        procs.host_mesh  # noqa: B018


def test_a_host_mesh_is_ready_and_real():
    host = this_host()
    assert host.initialized.get() is True
    assert (host.stream_logs, host.is_fake_in_process) == (False, False)
    assert host == this_host() != host.flatten("hosts")


def test_procs_inherit_the_environment_and_get_no_cuda_variable(tmp_path):
    def program():
        os.environ["SET_BY_THE_SCRIPT"] = "yes"
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        worker = this_host().spawn_procs({"gpus": 1}).spawn("worker", Worker)
        for name in ("INHERITED", "SET_BY_THE_SCRIPT", "CUDA_VISIBLE_DEVICES"):
            print(worker.run.call_one(os.getenv, name).get())

    assert run_program(program, tmp_path, env={"INHERITED": "yes"}).stdout == "yes\nyes\nNone\n"


@pytest.mark.parametrize("is_async", [False, True])
def test_bootstrap_runs_once_in_each_proc_before_any_actor(new_procs, is_async):
    def bootstrap():
        os.environ["BOOTSTRAPPED"] = os.environ.get("BOOTSTRAPPED", "") + "once"

    async def async_bootstrap():
        await asyncio.sleep(0.01)
        bootstrap()

    procs = new_procs({"gpus": 2}, bootstrap=async_bootstrap if is_async else bootstrap)
    assert ask(procs, os.getenv, "BOOTSTRAPPED") == ["once", "once"]


def test_actors_that_bootstrap_spawns_outlive_it(new_procs):
    def bootstrap():
        sys.helper = this_proc().spawn("helper", Worker)

    procs = new_procs(bootstrap=bootstrap)
    assert ask(procs, lambda: sys.helper.run.call_one(int).get()) == [0]


def test_a_failed_bootstrap_fails_initialized(tmp_path):
    def program():
        procs = this_host().spawn_procs(bootstrap=lambda: fail(KeyError("no driver")))
        error = procs.initialized.exception()
        assert isinstance(error, ActorError), repr(error)
        assert "no driver" in str(error)

    run_program(program, tmp_path)


def test_proc_bind_needs_one_binding_for_each_proc():
    with pytest.raises(ValueError):
        this_host().spawn_procs({"gpus": 2}, proc_bind=[{"cpus": "0"}])


def test_proc_bind_pins_each_proc(new_procs):
    cpus = [min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))]
    procs = new_procs({"gpus": 2}, proc_bind=[{"cpus": str(cpu)} for cpu in cpus])
    assert ask(procs, os.sched_getaffinity, 0) == [{cpu} for cpu in cpus]


def test_a_bootstrap_command_holds_for_one_call(new_procs):
    command = default_bootstrap_cmd()
    assert os.path.exists(command.program)
    assert isinstance(command.args, list)
    same = new_procs(bootstrap_command=command.with_env({"MARK": "all"}))
    each = new_procs(
        {"gpus": 2}, bootstrap_command=lambda point: command.with_env({"MARK": str(point.rank)})
    )
    marks = [ask(procs, os.getenv, "MARK") for procs in (same, each, new_procs())]
    assert marks == [["all"], ["0", "1"], [None]]
    assert "MARK" not in command.env


def test_with_python_executable_reaches_procs_that_procs_spawn(tmp_path):
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\nLAUNCHES=x$LAUNCHES exec {sys.executable} "$@"\n')
    launcher.chmod(0o755)
    procs = this_host().with_python_executable(str(launcher)).spawn_procs()

    def launches():
        return os.environ.pop("LAUNCHES"), ask(this_host().spawn_procs(), os.getenv, "LAUNCHES")[0]

    ((child, grandchild),) = ask(procs, launches)
    procs.stop().get()
    assert child.startswith("x")
    assert grandchild.startswith("x")


class Tidy(Worker):
    def __init__(self, journal):
        self.journal = journal
        atexit.register(journal.write, "exit")

    def __cleanup__(self, exc):
        self.journal.write(f"cleanup {exc}")


def test_stopping_procs_cleans_up_and_exits_normally(new_procs, journal):
    procs = new_procs({"gpus": 2})
    pids = procs.spawn("tidy", Tidy, journal).pid.call().get().values()
    assert procs.stop().get() is None
    wait_for_exit(pids)
    assert sorted(journal.lines()) == ["cleanup None"] * 2 + ["exit"] * 2


def test_stopping_procs_waits_for_pending_spawns(new_procs, journal):
    procs = new_procs()
    procs.spawn("tidy", Tidy, journal)
    procs.stop("finished").get()
    journal.wait_for("cleanup None")


def test_a_slice_or_a_copy_cannot_stop_procs(procs, proc):
    with pytest.raises(ValueError):
        procs.slice(rows=0).stop().get()
    error = proc.spawn("holder", Worker).run.call_one(lambda: procs.stop().get()).exception()
    assert isinstance(error.exception, ValueError)


def test_async_with_stops_procs_and_refuses_stopped_ones():
    async def main():
        async with this_host().spawn_procs() as procs:
            pid = await procs.spawn("worker", Worker).pid.call_one()
        with pytest.raises(RuntimeError):
            async with procs:
                pass
        with pytest.raises(RuntimeError):
            await procs.spawn("late", Worker).initialized
        async with this_host().spawn_procs() as procs:
            await procs.stop()
        return pid

    wait_for_exit([asyncio.run(main())])


def test_an_actor_mesh_is_initialized_to_none(proc):
    assert proc.spawn("worker", Worker).initialized.get() is None


@danaus_only("may drop the queue")
def test_stopping_actors_drains_their_queues_and_spares_the_rest(proc, journal, gate):
    tidy, other = proc.spawn("tidy", Tidy, journal), proc.spawn("other", Worker)
    tidy.run.broadcast(gate.wait)
    tidy.run.broadcast(journal.write, "queued")
    stopped = tidy.stop()
    gate.open()
    assert not stopped.get()
    assert journal.lines() == ["queued", "cleanup None"]
    assert other.run.call_one(int).get() == 0


def test_only_the_mesh_that_spawn_returned_can_stop_actors_and_may_do_so_twice(procs):
    actors = procs.spawn("actors", Worker)
    with pytest.raises(NotImplementedError):
        actors.slice(rows=0).stop().get()
    actors.stop().get()
    actors.stop().get()


def test_a_call_to_a_stopped_actor_says_so(proc):
    worker = proc.spawn("worker", Worker)
    worker.stop().get()
    with pytest.raises(SupervisionError, match="stopped"):
        worker.pid.call_one().get()


@danaus_only("drops the reason")
def test_a_call_to_a_stopped_actor_gives_the_reason(proc):
    worker = proc.spawn("worker", Worker)
    worker.stop("its shift ended").get()
    with pytest.raises(SupervisionError, match="its shift ended"):
        worker.pid.call_one().get()


def test_a_host_mesh_that_is_only_a_reference_cannot_be_stopped():
    for end in (this_host().slice().stop, this_host().slice().shutdown):
        with pytest.raises(RuntimeError):
            end().get()


def test_stop_resolves_though_init_never_returns(tmp_path):
    def program():
        import danaus.actor
        from danaus.config import configure

        class Stuck(Worker):
            def __init__(self):
                threading.Event().wait()

        danaus.actor.unhandled_fault_hook = print
        configure(stop_actor_timeout="200ms", process_exit_timeout="200ms")
        stuck = this_host().spawn_procs().spawn("stuck", Stuck)
        stuck.initialized.get()
        stuck.stop().get()

    run_program(program, tmp_path)


def test_shutdown_context_stops_all_and_may_be_repeated(tmp_path):
    def program():
        pids = this_host().spawn_procs({"gpus": 2}).spawn("worker", Worker).pid.call().get()
        assert shutdown_context().get() is None
        wait_for_exit(pids.values())
        assert shutdown_context().get() is None

    run_program(program, tmp_path)


def test_the_end_of_the_script_stops_its_procs(tmp_path):
    def program():
        print(this_host().spawn_procs().spawn("worker", Worker).pid.call_one().get())

    wait_for_exit([int(run_program(program, tmp_path).stdout)])


def test_the_transport_is_chosen_once(tmp_path):
    def program():
        enable_transport("ipc")
        enable_transport(ChannelTransport.Unix)
        this_proc().spawn("worker", Worker).pid.call_one().get()
        try:
            enable_transport("tcp")
        except RuntimeError:
            print("refused")

    assert run_program(program, tmp_path).stdout == "refused\n"


@pytest.mark.parametrize(
    "name",
    [
        "Unix",
        "Local",
        "TcpWithLocalhost",
        "TcpWithHostname",
        "Tls",
        "MetaTlsWithHostname",
        "MetaTlsWithIpV6",
    ],
)
def test_transports_can_be_pickled(name):
    transport = getattr(ChannelTransport, name)
    assert pickle.loads(pickle.dumps(transport)) == transport


def test_ids_survive_printing():
    uid = Uid.instance("trainer")
    assert (uid.label, uid.is_instance, uid.is_singleton) == ("trainer", True, False)
    assert len({uid, Uid.from_string(str(uid)), Uid.instance("trainer"), Uid.anonymous()}) == 3
    proc_id = ProcId(uid)
    assert (proc_id.uid, proc_id.label) == (uid, "trainer")
    assert {ProcId.from_string(str(proc_id))} == {proc_id}
