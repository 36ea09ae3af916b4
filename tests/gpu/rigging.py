"""Environments in which a process finds one vendor's stand-ins, and no other GPU."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from waiting import PATIENCE

PROGRAMS = Path(__file__).parent
BUILD = Path(__file__).parents[2] / "build"
VENDOR = BUILD / "vendor"
PLATFORMS = {"cuda-12": "cuda", "cuda-13": "cuda", "hip-5": "rocm", "hip-7": "rocm"}
NEWEST = ("cuda-13", "hip-7")
APART = {"DANAUS_HOST_ID": "a host", "DANAUS_INTERFACE": "127.0.0.1"}


def standins(version, build="dev"):
    return BUILD / build / "standins" / version


def rigged(version, folder, build="dev", **more):
    """What to add to the environment. The collective library's ranks meet in `folder`."""
    return {
        "LD_LIBRARY_PATH": str(standins(version, build)),
        "GPU_PLATFORM": PLATFORMS[version],
        "STANDIN_FOLDER": str(folder),
    } | more


def run(*command, env, status=0):
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def evaluate(source, env):
    """What a program leaves in `result`. It may call `mapped()` for the libraries that it has."""
    before = "def mapped(): return sorted({l.split()[-1] for l in open('/proc/self/maps')})\n"
    after = "\nimport json; print(); print(json.dumps(result))"
    done = run(sys.executable, "-c", before + textwrap.dedent(source) + after, env=env)
    return json.loads(done.stdout.splitlines()[-1])
