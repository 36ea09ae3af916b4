"""Named slots for the jobs that the commands work on.

.monarch/job_state.pkl -> NAME/state.pkl    the current context, and its saved job
.monarch/NAME/job.json                      where its job object is defined
"""

import json
import os
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

from danaus.job._key import write_private
from danaus.job._trait import DEFAULT_JOB_PATH, JobTrait, load_if_present
from danaus.job._waiting import JobError

DEFAULT = "default"

_FORMAT = 1
_LINK = Path(DEFAULT_JOB_PATH)
_STATE, _DEFINITION = "state.pkl", "job.json"
_RESERVED = ("logs", _LINK.name)


def _folder(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name in _RESERVED:
        raise ValueError(
            f"{name!r} cannot name a context: use letters, digits, _, . and -, but not "
            f"{' or '.join(_RESERVED)}"
        )
    return _LINK.parent / name


def _existing(name: str) -> Path:
    if name not in names():
        raise ValueError(f"there is no context {name!r}; there are: {', '.join(names())}")
    return _folder(name)


def names() -> list[str]:
    folders = [path.name for path in _LINK.parent.glob("*") if path.is_dir()]
    return sorted({DEFAULT, *folders}.difference(_RESERVED))


def current() -> str:
    return _LINK.readlink().parent.name if _LINK.is_symlink() else DEFAULT


def create(name: str) -> None:
    if name in names():
        raise ValueError(f"there is a context {name!r} already")
    _folder(name).mkdir(parents=True)


def use(name: str) -> None:
    _existing(name).mkdir(parents=True, exist_ok=True)
    # A script may have cached its job here before there were contexts.
    if _LINK.exists() and not _LINK.is_symlink():
        _folder(DEFAULT).mkdir(exist_ok=True)
        _LINK.replace(_folder(DEFAULT) / _STATE)
    draft = _LINK.with_name(f".draft-{os.getpid()}")
    draft.symlink_to(Path(name, _STATE))
    draft.replace(_LINK)


def _find_local_modules() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def kill(name: str) -> bool:
    """Whether there was a job."""
    path = _LINK.resolve() if name == current() else _existing(name) / _STATE
    _find_local_modules()
    if not (job := load_if_present(path)):
        return False
    job._discard()
    path.unlink()
    return True


def remove(name: str) -> None:
    kill(name)
    if name == current():
        use(DEFAULT)
    if _folder(name).exists():
        shutil.rmtree(_folder(name))


def _imported(module_path: str) -> JobTrait:
    module, _, attribute = module_path.rpartition(".")
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise ValueError(f"name a job as MODULE.ATTRIBUTE, such as jobs.job, not {module_path!r}")
    _find_local_modules()
    try:
        found = vars(import_module(module))
    except ModuleNotFoundError as error:
        raise ValueError(f"cannot import {module_path}: {error}") from None
    job = found.get(attribute)
    if not isinstance(job, JobTrait):
        jobs = [f"{module}.{name}" for name, value in found.items() if isinstance(value, JobTrait)]
        raise ValueError(f"{module_path} is not a job; {module} has: {', '.join(jobs) or 'none'}")
    return job


def set_current_job(module_path: str) -> None:
    """Records the job object, as "module.attribute", that the current context stands for."""
    _imported(module_path)
    use(current() if current() in names() else DEFAULT)
    definition = {"format": _FORMAT, "job": module_path}
    write_private(_folder(current()) / _DEFINITION, f"{json.dumps(definition)}\n".encode())


def load_current_job() -> JobTrait:
    """Imports the job object that `set_current_job` recorded."""
    path = _folder(current()) / _DEFINITION
    try:
        definition = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise JobError(
            f"the context {current()} has no job: run `danaus apply MODULE.ATTRIBUTE`"
        ) from None
    except ValueError as error:
        raise JobError(f"cannot read {path}: {error}") from None
    match definition:
        case {"format": int(written)} if written > _FORMAT:
            raise JobError(f"{path} has format {written}, from a newer Danaus")
        case {"format": int(), "job": str(module_path)}:
            return _imported(module_path)
    raise JobError(f"{path} does not name a job: run `danaus apply MODULE.ATTRIBUTE`")
