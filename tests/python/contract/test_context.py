import os
import pickle
import threading

import pytest

from contract.helpers import Worker
from contract.programs import run_program
from danaus.actor import (
    ActorError,
    context,
    current_actor_name,
    current_rank,
    current_size,
    get_or_spawn_controller,
    this_host,
    this_proc,
)


def instance():
    return context().actor_instance


def ask(workers, question):
    return workers.run.call(question).get().values()


@pytest.fixture(scope="module")
def workers(procs):
    return procs.spawn("workers", Worker)


def test_the_client_is_one_root_actor_whatever_thread_asks():
    ids = []
    thread = threading.Thread(target=lambda: ids.append(str(instance().actor_id)))
    thread.start()
    thread.join()
    assert ids == [str(instance().actor_id)]
    assert (instance().name, str(instance())) == ("root", "<root>")
    assert (current_rank().rank, current_size()) == (0, {})


def test_the_message_rank_is_relative_to_the_slice_called(workers):
    def ranks():
        return dict(context().message_rank), current_rank().rank, current_size()

    assert ask(workers.slice(gpus=1).rename(rows="dp"), ranks) == [
        ({"dp": 0}, 0, {"dp": 2}),
        ({"dp": 1}, 1, {"dp": 2}),
    ]


def test_the_instance_rank_is_fixed_at_spawn(procs, workers):
    assert ask(workers.slice(gpus=1), lambda: instance().rank.rank) == [1, 3]
    on_a_slice = procs.slice(rows=1).spawn("row", Worker)
    assert ask(on_a_slice, lambda: dict(instance().rank)) == [{"gpus": 0}, {"gpus": 1}]


def test_in_init_the_message_rank_is_the_spawn_position(procs):
    class Early(Worker):
        def __init__(self):
            self.kept = current_rank().rank

    assert procs.spawn("early", Early).recall.call().get().values() == [0, 1, 2, 3]


def test_an_actor_knows_its_proc_and_proc_mesh(workers):
    def describe():
        neighbour = instance().proc.spawn("neighbour", Worker)
        same_process = neighbour.pid.call_one().get() == os.getpid()
        return same_process, instance().proc.sizes, instance().proc_mesh.sizes

    assert ask(workers, describe) == [(True, {}, {"rows": 2, "gpus": 2})] * 4


def test_identifiers_are_unique(procs, workers):
    twins = procs.spawn("workers", Worker)
    names = ask(workers, current_actor_name) + ask(twins, current_actor_name)
    assert len(set(names)) == 8
    assert names[:4] == ask(workers, lambda: str(instance().actor_id))
    proc_ids = ask(workers, lambda: str(instance().proc_id))
    assert len(set(proc_ids)) == 4
    assert proc_ids == ask(twins, lambda: str(instance().proc_id))


def test_an_actor_knows_its_name_class_and_creator(procs):
    def spawn_child():
        child = this_proc().spawn("child", Worker)
        return child.run.call_one(lambda: (str(instance()), instance().creator)).get()

    parent = procs.slice(rows=0).spawn("parent", Worker).slice(gpus=1)
    chain, creator = parent.run.call_one(spawn_child).get()
    worker = "contract.helpers.Worker"
    assert chain == f"<root>.<{worker} parent{{'gpus': 1/2}}>.<{worker} child>"
    creator = pickle.loads(pickle.dumps(creator))
    assert (creator.name, creator.class_name, creator.rank.rank) == ("parent", worker, 1)
    assert creator.creator.name == "root"


def test_this_proc_is_the_callers_own_process(workers):
    local = this_proc().spawn("local", Worker)
    assert local.pid.call_one().get() == os.getpid()
    local.stop().get()
    pids = ask(workers, lambda: this_proc().spawn("local", Worker).pid.call_one().get())
    assert pids == ask(workers, os.getpid)


def test_this_host_has_no_dimensions(new_procs, workers):
    assert this_host().sizes == {}
    assert new_procs({"hosts": 1}).sizes == {"hosts": 1}
    assert ask(workers, this_host) == [this_host()] * 4


def test_a_controller_is_one_actor_in_the_client_whoever_asks_first(tmp_path):
    def program():
        class Registry(Worker):
            def __init__(self, first):
                self.kept = [first]

        def register():
            registry = get_or_spawn_controller("registry", Registry, current_rank().rank).get()
            registry.keep.call_one("seen").get()
            return registry.pid.call_one().get()

        workers = this_host().spawn_procs({"gpus": 3}).spawn("workers", Worker)
        assert workers.run.call(register).get().values() == [os.getpid()] * 3
        registry = get_or_spawn_controller("registry", Registry, "ignored").get()
        first, *rest = registry.recall.call_one().get()
        assert (first in range(3), rest) == (True, ["seen"] * 3)

    run_program(program, tmp_path)


def test_a_failed_controller_spoils_only_its_own_name(tmp_path):
    def program():
        from waiting import wait_until

        healthy = get_or_spawn_controller("healthy", Worker).get()
        get_or_spawn_controller("doomed", Worker).get().run.broadcast(int, "not a number")
        error = wait_until(lambda: get_or_spawn_controller("doomed", Worker).exception())
        assert isinstance(error, ActorError), repr(error)
        assert healthy.pid.call_one().get() == os.getpid()

    run_program(program, tmp_path)
