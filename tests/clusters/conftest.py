import os
from contextlib import closing

import pytest

from kubernetes_bed import KubernetesBed
from network import Unavailable
from slurm_bed import SlurmBed

# As in tests/python: OpenMP's threads spin, which is very slow where the cores are shared.
os.environ["OMP_NUM_THREADS"] = "1"


def _bed(name, make):
    try:
        bed = make()
    except Unavailable as reason:
        pytest.skip(f"this machine cannot host {name}: {reason}")
    with closing(bed):
        yield bed


@pytest.fixture(scope="module")
def slurm_bed():
    yield from _bed("Slurm", SlurmBed)


@pytest.fixture
def slurm(slurm_bed):
    """With all its nodes up and idle."""
    slurm_bed.reset()
    return slurm_bed


@pytest.fixture(scope="module")
def kubernetes():
    yield from _bed("Kubernetes", KubernetesBed)
