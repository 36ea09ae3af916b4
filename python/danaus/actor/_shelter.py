"""A scheduler signals every process of a job, but below a worker only the worker should act."""

import os
import signal

VARIABLE = "DANAUS_SHELTERED"
NOTICES = (signal.SIGTERM, signal.SIGUSR1)


def _ignore(_number: int, _frame: object) -> None:
    """Not SIG_IGN, which subprocesses would keep, so that `terminate` could not end them."""


def enter() -> None:
    if VARIABLE in os.environ:
        for number in NOTICES:
            signal.signal(number, _ignore)
            signal.siginterrupt(number, False)


def is_sheltered_from(number: int) -> bool:
    """False once the program has set a handler of its own."""
    return signal.getsignal(number) is _ignore


def _leave() -> None:
    for number in NOTICES:
        if is_sheltered_from(number):
            signal.signal(number, signal.SIG_DFL)


def exclude_forks() -> None:
    """From now on a forked child, such as a data loader's, dies of those signals as usual."""
    if VARIABLE in os.environ:
        os.register_at_fork(after_in_child=_leave)
