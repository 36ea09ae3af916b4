"""What the beds of schedulers have in common."""

import os
import subprocess
import sys
from pathlib import Path

from network import Unavailable

ROOT = Path(__file__).parents[2]
TOOLS = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"


def need(*packages):
    if os.geteuid() != 0:
        raise Unavailable("it needs root")
    done = subprocess.run([ROOT / "scripts/need", *packages], capture_output=True, text=True)
    if done.returncode or "not Debian" in done.stderr:
        raise Unavailable(done.stderr.strip())
