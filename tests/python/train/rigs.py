"""What tests do to a trainer's process before it starts."""

import math
import os
import resource
import signal

import torch

from danaus.replicas import faults
from danaus.train import checkpoints, device, model, saving
from danaus.train.data import Data
from danaus.train.presets import PRESETS, Preset

TOY = Preset(4, 1, 2, 1, 4, 256, batch_size=2, seq_len=16, lr=1e-2)
LIKE_A_LARGE_ONE = Preset(32, 2, 2, 1, 32, 256, 2, 16, 1e-2, tied=True, recomputes=True)
POISON = 3


def fill_the_disk(seat):
    """The last rank can write no file as large as its part of a checkpoint."""
    if seat.rank == seat.ranks - 1:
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


def poison_a_microbatch(seat):
    """It gives NaN in the last rank of any replica."""
    microbatch, loss, numbers = Data.microbatch, model.loss, []

    def remembering(self, number, *share):
        numbers.append(number)
        return microbatch(self, number, *share)

    if seat.rank == seat.ranks - 1:
        Data.microbatch = remembering
        model.loss = lambda *inputs: loss(*inputs) * (math.nan if numbers[-1:] == [POISON] else 1)


def add_the_toy_model(seat):
    PRESETS["toy"] = TOY


def add_a_model_like_a_large_one(seat):
    PRESETS["toy"] = LIKE_A_LARGE_ONE


def compute_in_bf16(seat):
    add_a_model_like_a_large_one(seat)
    device.precision = lambda _: torch.bfloat16
