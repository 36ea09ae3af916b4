"""Gives hosts back when the process that holds them is killed (S2)."""

import pickle
import subprocess
import sys

from danaus import _link
from danaus.job._key import environment_without_key
from danaus.job._source import Source

# A shell costs nothing while it waits. Python starts only if the pipe closes with no line in it.
_SCRIPT = 'trap "" HUP INT TERM; read _ || exec "$0" -P -c "$1" "$2"'
_RELEASE = """
import pickle, sys
with open(int(sys.argv[1]), "rb") as file:
    pickle.load(file).release()
"""


class Guardian:
    def __init__(self, source: Source) -> None:
        with open(_link.memory_file("danaus-allocation"), "w+b") as file:
            pickle.dump(source, file)
            file.seek(0)
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, sys.executable, _RELEASE, str(file.fileno())],
                env=environment_without_key(),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[file.fileno()],
                start_new_session=True,
            )

    def dismiss(self) -> None:
        self._process.communicate(b"\n")

    def take_over(self) -> None:
        """For a release that was interrupted."""
        assert self._process.stdin is not None
        self._process.stdin.close()
