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

# Each host has its own value for these.
_OF_ONE_HOST = ("DANAUS_INTERFACE", "DANAUS_KEY_FILE", "DANAUS_HOST_ID")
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
    env = {name: value for name, value in os.environ.items() if name not in _OF_ONE_HOST}
    return python_command(None).with_env(env)


def localized(
    command: BootstrapCommand, any_python: bool, env: Mapping[str, str]
) -> BootstrapCommand:
    """Another machine's command, for this one. `env` gives way to the command's own."""
    if tuple(command.args[:-1]) == _ARGS[:-1]:
        command = replace(command, args=list(_ARGS))
    program = sys.executable if any_python else command.program
    return replace(command, program=program, env={**env, **command.env})


def without_interpreter(path: Sequence[str]) -> list[str]:
    """Leaves out the standard library and installed packages, which another has its own of."""
    import sysconfig

    stock = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    return [entry for entry in path if not any(f"{entry}/".startswith(f"{s}/") for s in stock)]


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
    controller: int,
) -> dict[str, object]:
    """The arguments of `Node.start_proc` that say what to run.

    Programs share no preloads, since the code may have changed between their starts.
    """
    env = {**inherited, **_encoded(command.env)}
    argv = [command.arg0 or command.program, *command.args]
    key = None
    if tuple(command.args) == _ARGS and preload:
        argv += [",".join(preload), *path]
    # Any other command may be a wrapper that has to run for each proc.
    if tuple(command.args) == _ARGS and not _is_script(command.program):
        early = tuple(map(os.fsencode, _READ_AT_START + (_READ_AT_IMPORT if preload else ())))
        variables = sorted(item for item in env.items() if item[0].startswith(early))
        key = repr((variables, controller if preload else 0)).encode()
    return {
        "program": os.fsencode(command.program),
        "argv": tuple(map(os.fsencode, argv)),
        "env": tuple(name + b"=" + value for name, value in env.items()),
        "template_key": key,
    }
