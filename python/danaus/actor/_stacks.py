"""Lets `danaus ps` read this process's Python stacks, even while a thread holds the GIL.

A signal makes faulthandler, which needs no GIL, append them to a memory file. `danaus ps` finds
that file among the process's descriptors, and so signals only processes that expect it.
"""

import faulthandler
import os

from danaus import _link

FILE_NAME = "danaus-stacks"
# SIGRTMIN + 7 with glibc. Spelled out, since importing `signal` would slow each proc's start.
SIGNAL = 41

_installed_in: int | None = None


def install() -> None:
    global _installed_in
    if _installed_in != os.getpid():
        _installed_in = os.getpid()
        faulthandler.register(SIGNAL, _link.memory_file(f"{FILE_NAME}-{os.getpid()}"))
