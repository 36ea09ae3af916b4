"""Requests to a live run. They are files in its directory, so any host that sees it may ask."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

_FOLDER = ".requests"
_KILL = re.compile(r"kill-([0-9]+)-([0-9]+)")
# A run that has not looked for requests for so long was killed.
_HEARD_SECONDS = 30.0


def is_heard(out: Path) -> bool:
    """Whether the run goes on."""
    try:
        return time.time() < (out / _FOLDER / "looked").stat().st_mtime + _HEARD_SECONDS
    except OSError:
        return False


def ask_to_kill(out: Path, replica: int, incarnation: int) -> None:
    (out / _FOLDER / f"kill-{replica}-{incarnation}").touch()


def take_kills(out: Path) -> list[tuple[int, int]]:
    """Each replica and incarnation that is to be killed. It also shows that the run is live."""
    folder, kills = out / _FOLDER, []
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o755, exist_ok=True)
        (folder / "looked").touch()
        for name in os.listdir(folder):
            if asked := _KILL.fullmatch(name):
                (folder / name).unlink()
                kills.append((int(asked[1]), int(asked[2])))
    return kills


def clear(out: Path) -> None:
    shutil.rmtree(out / _FOLDER, ignore_errors=True)
