"""Runs the body of a function as the main script of a new process.

The rules about a client's own start, output and exit need a client of their own.
"""

import ast
import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from waiting import PATIENCE

_OF_THE_TEST_ALONE = ("pytest", "hypothesis", "contract.marks", "contract.programs")


def script_of(function, **constants):
    """The imports of the function's module, its parameters as constants, and then its body."""
    module = ast.parse(Path(inspect.getfile(function)).read_text())
    imports = [
        ast.unparse(node) for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    lines = [
        "import contract.subject",
        *(line for line in imports if line.split()[1] not in _OF_THE_TEST_ALONE),
        *(f"{name} = {value!r}" for name, value in constants.items()),
        *map(ast.unparse, definition.body),
    ]
    return "\n".join(lines) + "\n"


def start_program(function, folder, env=None, **constants):
    """Its output goes to the files `stdout` and `stderr` in `folder`."""
    script = folder / "program.py"
    script.write_text(script_of(function, **constants))
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), **(env or {})}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        return subprocess.Popen(
            [sys.executable, script],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )


def finish_program(process, folder, status=0):
    try:
        process.wait(PATIENCE)
    finally:
        process.kill()
    stdout, stderr = ((folder / name).read_text() for name in ("stdout", "stderr"))
    assert process.returncode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def run_program(function, folder, status=0, env=None, **constants):
    return finish_program(start_program(function, folder, env, **constants), folder, status)
