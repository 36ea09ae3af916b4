"""The guide and the examples run, and print what they should."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from waiting import PATIENCE

ROOT = Path(__file__).parents[3]


def output_of(script):
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_getting_started(tmp_path):
    guide = (ROOT / "docs/getting-started.md").read_text()
    code, printed = (
        "".join(re.findall(f"(?s)```{kind}\n(.*?)```", guide)) for kind in ("python", "text")
    )
    (tmp_path / "guide.py").write_text(code)
    assert output_of(tmp_path / "guide.py") == printed != ""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ping_pong", "pong ends the rally at table 0\npong ends the rally at table 1\n"),
        ("supervision", r"(?s).*SIGKILL.*\n\[0, 1, 4, 9, 16, 25\]\n"),
        ("work_queue", "1229 primes below 10,000\n"),
        pytest.param("spmd", r"(?s).*\[3.0, 3.0, 3.0\]\n", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_example(name, expected):
    assert re.fullmatch(expected, output_of(ROOT / f"examples/actors_{name}.py"))
