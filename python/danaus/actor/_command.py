"""The command that starts a proc, and which procs may be forked from the same template."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import danaus

# The package's own folder comes last, for an interpreter that does not have it installed.
_BOOT = "import sys; sys.path.append(sys.argv[1]); from danaus.actor._proc import main; main()"
_ARGS = ("-P", "-c", _BOOT, os.path.dirname(os.path.dirname(danaus.__file__)))

# Variables that are read before a template forks: by the loader, the C library and Python,
_READ_AT_START = ("LD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "PYTHON", "ASAN_", "TSAN_")
# and by the libraries that tend to be preloaded.
_READ_AT_IMPORT = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "NPY_", "ATEN_"),
    *("TORCH_", "PYTORCH_", "HF_", "TRANSFORMERS_"),
)


@dataclass
class BootstrapCommand:
    """`program` runs with `arg0` (by default itself) and `args`, and `env` is added to ours."""

    program: str
    arg0: str | None = None
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)

    def with_env(self, env: Mapping[str, str]) -> BootstrapCommand:
        return replace(self, args=list(self.args), env={**self.env, **env})


def python_command(executable: str | None) -> BootstrapCommand:
    return BootstrapCommand(executable or sys.executable, None, list(_ARGS))


def default_bootstrap_cmd() -> BootstrapCommand:
    """The command that starts this process's procs."""
    return python_command(None).with_env(os.environ)


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    for name, value in variables.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"environment variables are strings, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}: {value!r} cannot be an environment variable")
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def _is_script(program: str) -> bool:
    try:
        with open(shutil.which(program) or program, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def launch_options(
    command: BootstrapCommand,
    inherited: Mapping[bytes, bytes],
    preload: Sequence[str],
    path: Sequence[str],
) -> dict[str, object]:
    """The arguments of `Node.start_proc` that say what to run."""
    env = {**inherited, **_encoded(command.env)}
    argv = [command.arg0 or command.program, *command.args]
    key = None
    if tuple(command.args) == _ARGS and preload:
        argv += [",".join(preload), *path]
    # Any other command may be a wrapper that has to run for each proc.
    if tuple(command.args) == _ARGS and not _is_script(command.program):
        early = tuple(map(os.fsencode, _READ_AT_START + (_READ_AT_IMPORT if preload else ())))
        key = repr(sorted(item for item in env.items() if item[0].startswith(early))).encode()
    return {
        "program": os.fsencode(command.program),
        "argv": tuple(map(os.fsencode, argv)),
        "env": tuple(name + b"=" + value for name, value in env.items()),
        "template_key": key,
    }
