"""Every test runs on one host, across hosts, and on a mix of both."""

import itertools

import pytest

from danaus._collective import Group
from waiting import PATIENCE

HOSTS = {
    "one-host": itertools.repeat(""),
    "a-host-each": map(str, itertools.count()),
    "mixed-in-the-clear": itertools.cycle("ab"),
}


@pytest.fixture(params=HOSTS)
def next_host(request, monkeypatch, tmp_path):
    """Moves this process, and those that it starts, to the host of the next member."""
    if request.param != "one-host":
        monkeypatch.setenv("DANAUS_INTERFACE", "127.0.0.1")
        monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))
        monkeypatch.setenv("DANAUS_LINK_TIMEOUT", str(PATIENCE))
        monkeypatch.setenv("DANAUS_ENCRYPT_BULK", str(int("clear" not in request.param)))
    return lambda: monkeypatch.setenv("DANAUS_HOST_ID", next(HOSTS[request.param]))


@pytest.fixture
def new_group(next_host):
    def new():
        next_host()
        return Group(PATIENCE)

    return new


@pytest.fixture
def make_groups(new_group):
    """Makes the members of a group in epoch 1. Each has a thread, so one test can drive all."""
    made = []

    def make(size):
        groups = [new_group() for _ in range(size)]
        made.extend(groups)
        for group in groups:
            group.configure(1, [member.address for member in groups])
        return groups

    yield make
    for group in made:
        group.close()
