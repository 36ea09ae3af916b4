import pickle
import subprocess
import sys
import threading

import cloudpickle
import pytest

from contract.helpers import Worker, fail
from contract.programs import run_program
from danaus.actor import Actor, ActorError, Channel, endpoint, this_host, this_proc


def test_the_receiver_has_a_copy_taken_at_send_time_even_in_the_same_proc(proc, gate):
    for where in (proc, this_proc()):
        worker, value = where.spawn("worker", Worker), [1]
        worker.run.broadcast(gate.wait)
        worker.keep.broadcast(value)
        value.append(2)
        gate.open()
        assert worker.recall.call_one().get() == [[1]]
        worker.stop().get()
        gate.path.unlink()


def test_a_main_script_needs_no_guard(tmp_path):
    def program():
        print("started", flush=True)
        offset = 10

        class Adder(Actor):
            @endpoint
            def add(self, function):
                return function() + offset

        adders = this_host().spawn_procs({"gpus": 2}).spawn("adder", Adder)
        print(adders.add.call(lambda: offset).get().values())

    assert run_program(program, tmp_path).stdout == "started\n[20, 20]\n"


def test_importing_actor_loads_no_torch(tmp_path):
    def program():
        worker = this_host().spawn_procs().spawn("worker", Worker)
        print("torch" in sys.modules, worker.run.call_one(lambda: "torch" in sys.modules).get())

    assert run_program(program, tmp_path).stdout == "False False\n"


@pytest.mark.slow
def test_tensors_go_by_value(tmp_path):
    def program():
        import torch

        tensor = torch.arange(6, dtype=torch.bfloat16).view(2, 3).t()
        result = this_proc().spawn("worker", Worker).run.call_one(torch.Tensor.neg_, tensor).get()
        assert result.device.type == "cpu"
        assert torch.equal(result, -tensor)

    run_program(program, tmp_path)


def test_a_failure_to_pickle_is_the_callers_own_error(proc):
    worker = proc.spawn("worker", Worker)
    with pytest.raises(TypeError, match="pickle"):
        worker.keep.call_one(threading.Lock())
    assert worker.recall.call_one().get() == []


def test_a_failure_to_unpickle_is_an_error_of_the_endpoint(proc):
    class Brittle:
        def __reduce__(self):
            return fail, (KeyError("brittle"),)

    worker = proc.spawn("worker", Worker)
    with pytest.raises(ActorError, match="brittle"):
        worker.keep.call_one(Brittle()).get()
    assert worker.recall.call_one().get() == []


def test_a_result_that_cannot_be_pickled_is_an_error_of_the_endpoint(proc):
    with pytest.raises(ActorError, match="pickle"):
        proc.spawn("worker", Worker).run.call_one(threading.Lock).get()


def test_references_travel_nested_in_arguments_and_results(procs, proc):
    targets, (port, receiver) = procs.spawn("target", Worker), Channel.open()

    def use(references):
        references["ports"][0].send(references["slice"].rank.call().get().values())
        return [references["procs"].slice(rows=1).spawn("made", Worker)]

    references = {"slice": targets.slice(gpus=1), "ports": [port], "procs": procs}
    (made,) = proc.spawn("user", Worker).run.call_one(use, references).get()
    assert receiver.recv().get() == [0, 1]
    assert made.pid.call().get().values() == targets.slice(rows=1).pid.call().get().values()


def test_a_mesh_can_be_used_and_sent_before_it_exists(proc, new_procs, gate):
    late = new_procs({"gpus": 2}, bootstrap=gate.wait).spawn("late", Worker).slice(gpus=1)
    late.keep.broadcast("early")
    forwarded = proc.spawn("user", Worker).run.call_one(lambda m: m.recall.call_one().get(), late)
    gate.open()
    assert forwarded.get() in ([], ["early"])
    assert late.recall.call_one().get() == ["early"]


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_an_unrelated_client_can_use_a_pickled_mesh(tmp_path, pickler):
    def program(pickler):
        import importlib

        import contract.helpers

        worker = this_host().spawn_procs().spawn("worker", contract.helpers.Worker)
        stranger = (
            "import pickle, sys; "
            "pickle.load(sys.stdin.buffer).keep.call_one('from a stranger').get()"
        )
        subprocess.run(
            [sys.executable, "-c", f"import contract.subject; {stranger}"],
            input=importlib.import_module(pickler).dumps(worker),
            check=True,
        )
        print(worker.recall.call_one().get())

    assert (
        run_program(program, tmp_path, pickler=pickler.__name__).stdout == "['from a stranger']\n"
    )
