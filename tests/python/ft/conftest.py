import contextlib

import pytest

from ft.cluster import Cluster


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as clusters:

        def start(job, replicas, **options):
            started = Cluster(tmp_path_factory.mktemp("run"), job, replicas, **options)
            clusters.callback(started.close)
            return started

        yield start
