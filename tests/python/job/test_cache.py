"""JobTrait's states and its cache, with a subclass whose hosts are files."""

import os
import pickle
import shutil
import sys
import types
import uuid
from pathlib import Path

import pytest

import danaus.job
from danaus.job import JobError, JobState, JobTrait, LocalJob, job_load, job_loads
from danaus.job.kubernetes import ImageSpec, KubernetesJob

CACHE = Path("cache/job.pkl")
SAMPLES = Path(__file__).parent / "format-1"


class NoHosts:
    def stop(self):
        raise RuntimeError("it owns no hosts")


class FileJob(JobTrait):
    __module__ = "file_jobs"

    def __init__(self, size, refuses=False):
        super().__init__()
        self.size, self.refuses = size, refuses

    def _create(self, client_script):
        if self.refuses:
            raise JobError("refused")
        Path(f"held-{self.apply_id}").touch()

    def _state(self):
        return JobState({"trainers": NoHosts(), "loaders": NoHosts()})

    def can_run(self, spec):
        return spec.size == self.size and self.apply_id in held()

    def _kill(self):
        Path(f"held-{self.apply_id}").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "file_jobs", types.SimpleNamespace(FileJob=FileJob))


def held():
    return {path.name.removeprefix("held-") for path in Path().glob("held-*")}


def started(size):
    job = FileJob(size)
    job.state(CACHE)
    return job


def test_an_applied_job_allocates_once_and_leaves_no_file():
    job = FileJob(1)
    assert (job.active, job.apply_id) == (False, None)
    job.apply()
    job.apply()
    job.state(CACHE)
    assert held() == {str(uuid.UUID(job.apply_id))}
    assert not CACHE.exists()
    job.kill()
    job.kill()
    assert (job.active, job.apply_id, held()) == (False, None, set())


def test_a_rerun_adopts_the_cached_job_and_can_kill_it():
    first, second = started(1), started(1)
    assert held() == {first.apply_id} == {second.apply_id}
    job_loads(second.dumps()).kill()
    assert (held(), CACHE.exists()) == (set(), True)
    assert {started(1).apply_id} == held() != {first.apply_id}


def test_a_cached_job_that_does_not_fit_is_killed_first():
    started(1)
    with pytest.raises(JobError, match="refused"):
        (refused := FileJob(2, refuses=True)).state(CACHE)
    assert (held(), CACHE.exists(), refused.active) == (set(), False, False)


def test_the_cache_can_be_turned_off():
    first, second = FileJob(1), FileJob(1)
    first.state(None)
    second.state(None)
    assert set(os.listdir()) == {f"held-{first.apply_id}", f"held-{second.apply_id}"}


def test_a_job_that_cannot_be_cached_is_not_left_running():
    CACHE.parent.touch()
    with pytest.raises(FileExistsError):
        started(1)
    assert not held()


def test_the_cache_is_private_and_is_written_through_a_link():
    CACHE.parent.mkdir()
    CACHE.symlink_to("slot/state.pkl")
    started(1)
    job = started(2)
    assert CACHE.is_symlink()
    assert CACHE.stat().st_mode & 0o777 == 0o600
    assert job_load("cache/slot/state.pkl").apply_id == job.apply_id
    CACHE.chmod(0o666)
    with pytest.raises(JobError, match="another user can write"):
        started(2)


@pytest.mark.parametrize("content", [b"", b"text", pickle.dumps([]), pickle.dumps(LocalJob())[:-9]])
def test_a_damaged_cache_is_named_and_nothing_is_allocated(content):
    CACHE.parent.mkdir()
    CACHE.write_bytes(content)
    CACHE.chmod(0o600)
    with pytest.raises(JobError, match=r"cannot load the job in cache/job\.pkl: \w.*Remove"):
        started(1)
    assert not held()


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(danaus.job._trait, "_FORMAT", 2)
        started(1)
    with pytest.raises(JobError, match="format 2, from a newer Danaus"):
        started(1)


def test_the_first_format_still_loads():
    process, slurm, kubernetes = (
        job_loads((SAMPLES / f"{name}.pkl").read_bytes())
        for name in ("process", "slurm", "kubernetes")
    )
    assert process.active and not process.can_run(danaus.job.ProcessJob({"a": 1}))
    assert slurm._request == danaus.job.SlurmJob({"a": 2}, partition="main")._request
    assert (slurm._crew.job, slurm._key.content) == ("7", b"the key of a sample")
    spec = KubernetesJob("team")
    spec.add_mesh("a", 2, image_spec=ImageSpec("danaus"))
    assert kubernetes._meshes == spec._meshes
    assert kubernetes._pods[0].api.namespace == "team"

    Path(".monarch/default").mkdir(parents=True)
    shutil.copy(SAMPLES / "job.json", ".monarch/default")
    sys.modules["file_jobs"].job = FileJob(3)
    assert danaus.job.load_current_job().size == 3


def test_a_state_names_its_meshes():
    state = FileJob(1).state(None)
    assert isinstance(state.loaders, NoHosts)
    assert state.query_engine_client is None
    with pytest.raises(AttributeError, match="no mesh 'trainer'; it has: trainers, loaders"):
        _ = state.trainer


def test_what_is_not_offered_says_so():
    job = FileJob(1)
    for absent in (job.remote_mount, job.gather_mount, danaus.job.PortForwarder):
        with pytest.raises(NotImplementedError, match="Danaus does not offer"):
            absent("a")
    for ignored in (job.enable_telemetry, job.enable_admin):
        with pytest.warns(UserWarning, match="Danaus does not offer"):
            assert ignored() is job
