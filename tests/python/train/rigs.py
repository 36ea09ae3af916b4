"""What tests do to a trainer's process before it starts."""

import os
import resource
import signal

from danaus.replicas import faults
from danaus.train import checkpoints


def fill_the_disk(seat):
    """The last rank can write no file as large as its part of a checkpoint."""
    if seat.rank == seat.ranks - 1:
        from danaus.train import saving

        save = saving.dcp.save

        def limited(*arguments, **keywords):
            # Only for the while, since the limit holds for shared memory too.
            before = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
            try:
                save(*arguments, **keywords)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)

        saving.dcp.save = limited


def die_while_saving(seat):
    checkpoints.seal = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)


def spoil_a_gradient(seat):
    faults.arm("nan")
