"""What is installed works by itself: for a C programmer, and from a wheel."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/c"
TOOLS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "DANAUS_AGENT"}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=environment | {"PATH": TOOLS} | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_example(program):
    output = run(program, cwd=program.parent)
    assert output.startswith("all: 1 1 1 11 11 11\nrank 4 failed: the proc workers[4] (pid ")
    assert "was killed by SIGABRT; its last lines of stderr:\ncounter 4 is about to crash" in output
    assert output.endswith("top row: 1 1 1\nreplacement: 11\n")


def compile_with_pkg_config(tree, source, program):
    (package,) = tree.rglob("danaus.pc")
    flags = run("pkg-config", "--cflags", "--libs", "danaus", PKG_CONFIG_PATH=str(package.parent))
    run("cc", "-Wall", "-Wextra", "-Werror", source, *shlex.split(flags), "-o", program)
    return program


def build_with_cmake(prefix, folder):
    run("cmake", "-S", EXAMPLE, "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder)
    return folder / "counters"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved since."""
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / "build/dev", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_the_example_builds_with_pkg_config_and_needs_no_python(prefix, tmp_path):
    program = compile_with_pkg_config(prefix, EXAMPLE / "counters.c", tmp_path / "counters")
    check_example(program)
    assert "libpython" not in run("ldd", program, prefix / "libexec/danaus-agent")


def test_the_example_builds_with_cmake(prefix, tmp_path):
    check_example(build_with_cmake(prefix, tmp_path))


def test_the_manual_s_program_runs(prefix, tmp_path):
    manual = (ROOT / "docs/c-api.md").read_text()
    source, printed = re.search(r"```c\n(.*?)```.*?```text\n(.*?)```", manual, re.DOTALL).groups()
    (tmp_path / "hello.c").write_text(source)
    assert run(compile_with_pkg_config(prefix, tmp_path / "hello.c", tmp_path / "hello")) == printed


def test_each_header_stands_alone_in_strict_c(prefix):
    headers = sorted((prefix / "include/danaus").iterdir())
    assert [header.name for header in headers] == sorted(os.listdir(ROOT / "include/danaus"))
    strict = ["-std=c17", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only"]
    run("cc", *strict, "-I", prefix / "include", *headers)


def test_the_library_has_all_that_the_headers_declare(prefix):
    headers = "".join(path.read_text() for path in (prefix / "include/danaus").iterdir())
    declared = set(re.findall(r"^DANAUS_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    (library,) = prefix.rglob("libdanaus.so")
    assert "danaus_gather" in declared
    assert declared - set(run("nm", "-D", "--defined-only", library).split()) == set()


GREETING = """
import danaus
from danaus.actor import Actor, endpoint, this_host

class Greeter(Actor):
    @endpoint
    def home(self):
        import danaus
        return danaus.__file__

greeters = this_host().spawn_procs({"procs": 2}).spawn("greeters", Greeter)
print(danaus.__file__, *greeters.home.call().get().values())
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_wheel_serves_python_and_c(tmp_path):
    offline = ["--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", *offline, "--no-build-isolation", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("danaus-*-cp311-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"danaus/py.typed", "danaus/_actor.pyi"} <= set(archive.namelist())

    # The dependencies are borrowed from here, but not the path to the sources.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(*pip, "--python", python, "install", *offline, wheel)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    borrowed = [path for path in sys.path if path.endswith("site-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))

    homes = run(python, "-c", GREETING, cwd=tmp_path, PYTHONPATH="").split()
    assert homes == [str(site / "danaus/__init__.py")] * 3
    assert "supervision tree" in run(tmp_path / "env/bin/danaus", "ps", "--help", COLUMNS="200")
    check_example(compile_with_pkg_config(site, EXAMPLE / "counters.c", tmp_path / "counters"))
    check_example(build_with_cmake(site / "danaus", tmp_path / "build"))
