"""What all jobs have in common: their states, and the cache that lets a rerun reuse its hosts."""

from __future__ import annotations

import os
import pickle
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, Self

from danaus.actor import HostMesh
from danaus.job._absent import MeshAdminConfig, TelemetryConfig, no_mounts
from danaus.job._key import environment_without_key, write_private
from danaus.job._waiting import JobError, log

DEFAULT_JOB_PATH = ".monarch/job_state.pkl"

_FORMAT = 1
# The file in which a script that runs inside an allocation finds its job.
_BATCH_FILE = "DANAUS_BATCH_JOB_FILE"
_STOP_SECONDS = 15

StrPath = str | os.PathLike[str]


class JobState:
    """A job's host meshes, each as an attribute."""

    query_engine = query_engine_client = telemetry_url = dashboard_url = admin_url = None

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    def __getattr__(self, name: str) -> HostMesh:
        hosts: dict[str, HostMesh] = vars(self).get("_hosts", {})
        if name not in hosts:
            raise AttributeError(f"the job has no mesh {name!r}; it has: {', '.join(hosts)}")
        return hosts[name]

    def __repr__(self) -> str:
        return f"JobState({self._hosts})"


class JobTrait(ABC):
    """Named host meshes and their allocation, which lasts until `kill`. It can be pickled.

    A subclass calls `super().__init__()`, and supplies `_create`, `_state`, `can_run` and `_kill`.
    """

    def __init__(self) -> None:
        self._apply_id: str | None = None
        self._adopted: JobTrait | None = None
        self._attached: list[HostMesh] = []

    @abstractmethod
    def _create(self, client_script: str | None) -> None:
        """Asks for the hosts. If it raises, it leaves none."""

    @abstractmethod
    def _state(self) -> JobState:
        """Waits for the hosts, and attaches to them."""

    @abstractmethod
    def can_run(self, spec: JobTrait) -> bool:
        """Whether this job still has its hosts, and they are what `spec` describes."""

    @abstractmethod
    def _kill(self) -> None:
        """Gives the hosts back, if they are not gone already."""

    @property
    def apply_id(self) -> str | None:
        """Names the present allocation."""
        return self._adopted.apply_id if self._adopted else self._apply_id

    @property
    def active(self) -> bool:
        return self.apply_id is not None

    def apply(self, client_script: str | None = None) -> None:
        """Asks for hosts, unless it is active. `client_script` runs inside the allocation."""
        if self.active:
            return
        if client_script is not None and not os.path.isfile(client_script):
            raise FileNotFoundError(f"there is no script {client_script}")
        self._adopted, self._apply_id = None, str(uuid.uuid4())
        try:
            self._create(client_script)
        except BaseException:
            self._apply_id = None
            raise

    def state(self, cached_path: StrPath | None = DEFAULT_JOB_PATH) -> JobState:
        """Waits for the hosts, and attaches to them anew.

        A job that is not active takes over the one in `cached_path` if that fits. Otherwise it
        kills that one, asks for hosts, and leaves itself there for the next run.
        """
        if not self.active:
            self._activate(cached_path)
        state = (self._adopted or self)._state()
        self._attached += state._hosts.values()
        return state

    def _activate(self, cached_path: StrPath | None) -> None:
        if batch_file := os.environ.get(_BATCH_FILE):
            self._adopted = job_load(batch_file)
            return
        if cached_path is None:
            self.apply()
            return
        cached = load_if_present(cached_path)
        if cached and cached.active:
            if cached.can_run(self):
                self._adopted = cached._adopted or cached
                return
            cached._discard()
            os.unlink(os.path.realpath(cached_path))
        self.apply()
        # Before the wait, so that a script that is killed in it leaves a way to end the job.
        try:
            self.dump(cached_path)
        except BaseException:
            self._abandon()
            raise

    def kill(self) -> None:
        """Stops this process's procs on the hosts, which is no fault, and gives the hosts back."""
        attached, self._attached = self._attached, []
        stops = []
        for hosts in attached:
            with suppress(RuntimeError):  # It has been stopped, or is this host.
                stops.append(hosts.stop())
        with suppress(TimeoutError):
            for stop in stops:
                stop.exception(_STOP_SECONDS)
        if self._adopted:
            self._adopted.kill()
        elif self.active:
            self._kill()
        self._adopted = self._apply_id = None

    def _discard(self) -> None:
        """As `kill`, but a job that only found its hosts just lets go of them."""
        with suppress(NotImplementedError):
            self.kill()
        self._adopted = self._apply_id = None

    def _abandon(self) -> None:
        """For a start that failed, whose own error is the one to report."""
        try:
            self._discard()
        except JobError as error:
            log.warning("The job may be left over: %s", error)

    def _batch_environment(self, file: Path) -> dict[str, str]:
        """An environment in which `state()` of any job gives this one's hosts."""
        self.dump(file)
        return environment_without_key() | {"MONARCH_BATCH_JOB": "1", _BATCH_FILE: str(file)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_attached": [], "_format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (written := state.pop("_format", _FORMAT)) > _FORMAT:
            raise JobError(f"it has format {written}, from a newer Danaus; this reads {_FORMAT}")
        vars(self).update(state)

    def dumps(self) -> bytes:
        """A pickle, which holds the job's key."""
        return pickle.dumps(self)

    def dump(self, filename: StrPath) -> None:
        """Writes `dumps()` for this user alone, through a symbolic link if there is one."""
        path = Path(os.path.realpath(filename))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, self.dumps())

    def enable_telemetry(
        self,
        config: TelemetryConfig | None = None,
        *,
        mesh_admin_config: MeshAdminConfig | None = None,
        **options: object,
    ) -> Self:
        """Only warns."""
        text = "Danaus does not offer SQL telemetry: it exports to OpenTelemetry"
        warnings.warn(text, stacklevel=2)
        return self

    def enable_admin(self, config: MeshAdminConfig | None = None, **options: object) -> Self:
        """Only warns."""
        warnings.warn("Danaus does not offer an admin server: use `danaus ps`", stacklevel=2)
        return self

    def remote_mount(self, *arguments: object, **options: object) -> NoReturn:
        raise no_mounts("remote_mount")

    def gather_mount(self, *arguments: object, **options: object) -> NoReturn:
        raise no_mounts("gather_mount")


def job_loads(data: bytes) -> JobTrait:
    """The reverse of `JobTrait.dumps`. Like any pickle, `data` can run code."""
    job = pickle.loads(data)
    if not isinstance(job, JobTrait):
        raise TypeError(f"it holds a {type(job).__name__}, not a job")
    return job


def job_load(filename: StrPath = DEFAULT_JOB_PATH) -> JobTrait:
    """The reverse of `JobTrait.dump`. It refuses a file that another user could have written."""
    with open(filename, "rb") as file:
        about = os.fstat(file.fileno())
        if about.st_uid != os.geteuid() or about.st_mode & 0o002:
            raise JobError(f"will not load the job in {filename}: another user can write to it")
        try:
            return job_loads(file.read())
        except Exception as error:
            raise JobError(
                f"cannot load the job in {filename}: {error or type(error).__name__}. "
                "Remove the file, and end that job by hand if it still runs"
            ) from error


def load_if_present(filename: StrPath) -> JobTrait | None:
    return job_load(filename) if os.path.exists(filename) else None
