import contextlib

import pytest

from ft.cluster import Cluster


@pytest.fixture(scope="package", autouse=True)
def key_file(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        path = tmp_path_factory.mktemp("key") / "key"
        patch.setenv("DANAUS_KEY_FILE", str(path))
        yield path


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as clusters:

        def start(job, replicas, **options):
            started = Cluster(tmp_path_factory.mktemp("run"), job, replicas, **options)
            clusters.callback(started.close)
            return started

        yield start
