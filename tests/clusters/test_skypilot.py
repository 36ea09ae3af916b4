"""SkyPilot's real SDK, in its own environment, with no network but loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from beds import ROOT
from network import why_unavailable
from scenes import HOSTILE, Stage

IN_SKYPILOT = (ROOT / "scripts/peer-env", "skypilot")


@pytest.mark.timeout(1800)
def test_the_sdk_accepts_the_tasks_and_their_workers_run(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    subprocess.run(IN_SKYPILOT, check=True)
    python = tmp_path / f"{HOSTILE}\n.sh"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o700)
    settings = (f"HOME={tmp_path}", f"PYTHONPATH={ROOT / 'python'}")
    scenes = Path(__file__).with_name("skypilot_scenes.py")
    Stage().run(*IN_SKYPILOT, "env", *settings, "python", scenes, python, cwd=tmp_path)
    assert not list(tmp_path.rglob("pwned"))
