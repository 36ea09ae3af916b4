"""All these tests share one mesh, whose procs are forked from a template with torch in it."""

import pytest

from contract.conftest import (  # noqa: F401
    _classes_travel_by_value,
    _patient_timeouts,
    faults,
    gate,
    journal,
)
from danaus.actor import this_host
from danaus.config import configured
from waiting import PATIENCE

PRELOAD = ["danaus.tensors"]


@pytest.fixture(scope="package")
def eight():
    with configured(message_delivery_timeout=f"{PATIENCE}s"):
        procs = this_host().spawn_procs({"procs": 8}, preload=PRELOAD)
    yield procs
    procs.kill().get()


@pytest.fixture(scope="package")
def mesh(eight):
    """Two by two, and not at the start of the spawn, so that its ranks are not the procs'."""
    return eight.slice(procs=slice(4, 8)).split(procs=("rows", "cols"), rows=2)


@pytest.fixture
def active(mesh):
    with mesh.activate():
        yield mesh


@pytest.fixture
def own_procs(faults):  # noqa: F811
    """Spawns procs that a test may break."""
    spawned = []

    def spawn(per_host, **options):
        spawned.append(this_host().spawn_procs(per_host, preload=PRELOAD, **options))
        return spawned[-1]

    yield spawn
    for procs in spawned:
        procs.kill().get()
