import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from danaus import _quorum, ft
from waiting import PATIENCE

LONG = timedelta(seconds=PATIENCE)


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture
def configure(store):
    """Makes process groups the members of one group, without a Manager."""
    prefixes, configured = itertools.count(), []

    def run(groups):
        address = f"127.0.0.1:{store.port}/{next(prefixes)}"
        with ThreadPoolExecutor(len(groups)) as pool:
            ranks = range(len(groups))
            list(pool.map(lambda r: groups[r].configure(address, str(r), r, len(groups)), ranks))
        configured.extend(groups)
        return groups

    yield run
    for group in configured:
        group.shutdown()


class Job:
    """A Lighthouse whose first quorum waits for all replicas, and a thread for each of those."""

    def __init__(self, replicas):
        self.lighthouse = _quorum.Lighthouse(
            replicas=replicas, join_timeout=None, heartbeat_timeout=None, hang_timeout=10 * PATIENCE
        )
        self._managers = []
        self._threads = ThreadPoolExecutor(8)
        self.start = self._threads.submit

    def manager(self, state=None, pg=None, **options):
        """`state` is a dict of things that have state dicts."""

        def load(saved):
            for name, thing in (state or {}).items():
                thing.load_state_dict(saved[name])

        def save():
            return {name: thing.state_dict() for name, thing in (state or {}).items()}

        defaults = {"load_state_dict": load, "state_dict": save, "min_replica_size": 1}
        defaults |= {"timeout": LONG, "quorum_timeout": LONG, "connect_timeout": LONG}
        defaults |= {"rank": 0, "world_size": 1, "lighthouse_addr": self.lighthouse.address}
        manager = ft.Manager(pg or ft.ProcessGroupGloo(LONG), **defaults | options)
        self._managers.append(manager)
        return manager

    def each(self, function, *columns):
        futures = [self.start(function, *row) for row in zip(*columns, strict=True)]
        return [future.result(PATIENCE) for future in futures]

    def close(self):
        for manager in self._managers:
            manager.shutdown()
        self._threads.shutdown()
        self.lighthouse.close()


@pytest.fixture
def make_job():
    jobs = []
    yield lambda replicas: jobs.append(Job(replicas)) or jobs[-1]
    for job in jobs:
        job.close()
