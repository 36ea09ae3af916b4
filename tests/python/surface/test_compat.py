"""`danaus run` and `danaus.compat`."""

import os
import subprocess
import sys

import pytest

from waiting import PATIENCE

MONARCH_PROGRAM = """
import subprocess, sys
import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch._src.actor.endpoint import endpoint
from monarch.actor import Actor, this_host
from monarch.utils import setup_env_for_distributed

class Importer(Actor):
    @endpoint
    def names(self):
        import monarch.spmd, torchft.coordination
        child = "from monarch.config import configure; print(configure.__module__, end='')"
        in_child = subprocess.check_output([sys.executable, "-c", child], text=True)
        return monarch.spmd.__name__, torchft.coordination.__name__, in_child

import danaus.actor
assert monarch.actor is danaus.actor and monarch.configure is danaus.configure
assert (SupervisionError, endpoint) == (danaus.actor.SupervisionError, danaus.actor.endpoint)
print(*this_host().spawn_procs().spawn("importer", Importer).names.call_one().get(), *sys.argv[1:])
"""
OURS = "danaus.spmd danaus.ft.coordination danaus.config"


@pytest.fixture
def python(tmp_path):
    """Runs Python where packages that stand for the real ones are installed."""
    for name in ("monarch", "torchft"):
        (tmp_path / "site" / name).mkdir(parents=True)
        (tmp_path / "site" / name / "__init__.py").write_text("REAL = True")

    def run(*arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    return run


def test_run_compat_reaches_procs_and_their_subprocesses(python, tmp_path):
    (tmp_path / "program.py").write_text(MONARCH_PROGRAM)
    result = python("-m", "danaus", "run", "--compat", "program.py", "--compat", "--help")
    assert result.stdout == f"{OURS} --compat --help\n", result.stderr


def test_install_does_too_even_after_procs_have_started(python):
    prelude = """
import danaus.actor, danaus.compat
danaus.actor.this_host().spawn_procs().initialized.get()
danaus.compat.install()
danaus.compat.install()
"""
    result = python("-c", prelude + MONARCH_PROGRAM)
    assert result.stdout == f"{OURS}\n", result.stderr


def test_the_real_packages_are_not_shadowed_unasked(python, tmp_path):
    (tmp_path / "plain.py").write_text(
        "import danaus.compat, monarch, torchft; exit(40 + monarch.REAL + torchft.REAL)"
    )
    assert python("-m", "danaus", "run", "-m", "plain").returncode == 42


def test_install_refuses_to_mix_with_the_real_package(python):
    result = python("-c", "import monarch, danaus.compat; danaus.compat.install()")
    assert "RuntimeError: the real monarch is already imported" in result.stderr


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import monarch.simulator", "No module named 'monarch.simulator'"),
        ("import monarch._src.tools", "No module named 'monarch._src.tools'"),
        ("from monarch.job.spmd import serve; serve([])", "does not offer serve"),
        ("from monarch._src.job.job import shell; shell(None)", "does not offer shell"),
        ("from monarch._src.actor.future import Task", "cannot import name 'Task'"),
    ],
)
def test_what_danaus_lacks_is_named(python, statement, message):
    result = python("-c", f"import danaus.compat; danaus.compat.install(); {statement}")
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("arguments", "message"), [(["absent.py"], "absent.py"), (["-m"], "-m")])
def test_run_refuses_what_it_cannot_run(python, arguments, message):
    result = python("-m", "danaus", "run", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
