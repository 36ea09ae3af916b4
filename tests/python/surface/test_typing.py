"""mypy follows an endpoint's signature through a mesh, an adverb and a future."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

# In strict mode an ignore that is not needed is an error, so each one asserts that error.
PROGRAM = """
from typing import assert_type

from danaus.actor import Actor, Channel, Future, Port, ValueMesh
from danaus.actor import concurrent_endpoint, endpoint, this_host


class Sync(Actor):
    def __init__(self, start: int) -> None: ...

    @endpoint
    def length(self, text: str) -> int:
        return len(text)

    @endpoint(explicit_response_port=True)
    def later(self, port: Port[bytes], size: int) -> None: ...


class Async(Actor):
    @endpoint(instrument=False)
    async def half(self, number: int) -> float:
        return number / 2

    @concurrent_endpoint
    async def name(self) -> str:
        return ""


async def main() -> None:
    procs = this_host().spawn_procs({"gpus": 2})
    mesh = procs.slice(gpus=slice(1)).spawn("sync", Sync, 0)
    assert_type(mesh.length.call("a"), Future[ValueMesh[int]])
    assert_type(mesh.slice(gpus=0).length.call_one("a").get(), int)
    assert_type((await mesh.length.call(text="a")).slice(gpus=0).values(), list[int])
    assert_type([future.get() for future in mesh.length.stream("a")], list[int])
    assert_type(await mesh.later.choose(3), bytes)
    assert_type(await procs.spawn("async", Async).half.call_one(1), float)
    assert_type(await procs.spawn("async", Async).name.call_one(), str)
    assert_type(await Channel[int].open()[1].recv(), int)
    await mesh.stop()

    mesh.length.call(1)  # type: ignore[arg-type]
    mesh.length.broadcast()  # type: ignore[call-arg]
    mesh.absent  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_calls_and_the_examples_type_check(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    examples = [
        ROOT / f"examples/actors_{name}.py" for name in ("ping_pong", "supervision", "work_queue")
    ]
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache"]
    result = subprocess.run(
        [*command, tmp_path / "program.py", *examples], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
