import pytest

from danaus.job import job_load
from scenes import Stage


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Jobs keep their state in the current directory, and outlive a test that fails."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    yield
    for saved in tmp_path.glob(".monarch/**/*state.pkl"):
        if saved.exists():
            job_load(saved).kill()


@pytest.fixture
def here():
    return Stage()
