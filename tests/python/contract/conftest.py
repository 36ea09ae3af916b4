"""One test for each rule of the actor API. `make test-monarch` runs them on Monarch itself.

With CONTRACT_WORKER=ADDRESS, the fixtures' procs are on that worker.
"""

import functools
import os

import cloudpickle
import pytest

from contract.subject import ON_MONARCH  # before any import of danaus

# isort: split
import danaus.actor
import waiting
from contract import helpers
from danaus.actor import attach_to_workers, this_host
from danaus.config import configured

if ON_MONARCH:
    # Its extra reports may arrive between two tests, where the default hook would end the run.
    danaus.actor.unhandled_fault_hook = print


@pytest.fixture(scope="module", autouse=True)
def _classes_travel_by_value(request):
    """As those of a main script do. Procs cannot import the tests."""
    modules = (request.module, helpers, waiting)
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in modules:
        cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(scope="module", autouse=True)
def _patient_timeouts():
    """So that none fires on a slow machine. A test of one shortens it."""
    keys = ("cleanup", "stop_actor", "process_exit", "message_delivery", "mesh_attach_config")
    limits = [f"{key}_timeout" for key in (*keys, "host_spawn_ready", "mesh_orphan")]
    with configured(**dict.fromkeys([*limits, "get_proc_state_max_idle"], f"{waiting.PATIENCE}s")):
        yield


class Faults(list):
    """The failures that reached the client."""

    def hook(self, failure):
        # Monarch also fails the client itself for each call that it makes to a dead actor.
        if not (ON_MONARCH and "undeliverable message for" in failure.report()):
            self.append(failure)

    def take(self, count=1):
        waiting.wait_until(lambda: len(self) >= count, f"{count} faults")
        return [self.pop(0) for _ in range(count)]


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    """A test must take every fault that it causes."""
    faults = Faults()
    monkeypatch.setattr(danaus.actor, "unhandled_fault_hook", faults.hook)
    yield faults
    # Monarch reports the death of a proc more than once.
    assert ON_MONARCH or [fault.report() for fault in faults] == []


@functools.cache
def _worker(address):
    return attach_to_workers(workers=[address]).slice(hosts=0)


def _host():
    address = os.environ.get("CONTRACT_WORKER")
    return _worker(address) if address else this_host()


@pytest.fixture(scope="module")
def procs(_patient_timeouts):
    """Two by two procs that a file's tests share, so nothing on them may fail."""
    procs = _host().spawn_procs({"rows": 2, "gpus": 2})
    yield procs
    procs.stop().get()


@pytest.fixture(scope="module")
def proc(procs):
    return procs.slice(rows=0, gpus=0)


@pytest.fixture
def new_procs(faults):
    """Spawns procs of this test's own."""
    spawned = []

    def spawn(per_host=None, **options):
        spawned.append(_host().spawn_procs(per_host, **options))
        return spawned[-1]

    yield spawn
    for procs in spawned:
        procs.stop().get()


@pytest.fixture
def gate(tmp_path):
    gate = helpers.Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def journal(tmp_path):
    return helpers.Journal(tmp_path / "journal")
