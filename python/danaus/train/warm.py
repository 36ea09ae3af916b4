"""Imported by the trainers' template, which so does once what each trainer would do at its start.

torch and transformers import much of themselves only when first used, so this takes a step.
"""

import ctypes
import gc

import torch

import danaus.train.trainer  # noqa: F401
from danaus import _gpu
from danaus.train import model
from danaus.train.optimizer import Optimizer
from danaus.train.presets import PRESETS, Preset
from danaus.train.ranks import Ranks

_TOY = Preset(32, 1, 2, 1, 32, 256, batch_size=2, seq_len=8, lr=1e-3, recomputes=True)


def _take_a_step(preset: Preset) -> None:
    llama = model.build(preset, preset.seq_len, Ranks())
    model.initialize(llama, 0, Ranks())
    optimizer = Optimizer(llama.parameters(), 1, preset.lr, Ranks())
    optimizer.initialize()
    # In a build for GPUs, a pass starts the driver even for a model on the CPU, and no fork
    # survives that.
    if _gpu.torch_platform() == "cpu":
        tokens = torch.zeros(preset.batch_size, preset.seq_len + 1, dtype=torch.int64)
        model.loss(llama, tokens).backward()
        optimizer.update(0)


# No fork survives OpenMP's threads either. Each trainer sets its own count.
torch.set_num_threads(1)
_take_a_step(_TOY)
if _gpu.torch_platform() == "cpu":
    # Only this model's steps are so short that compiling their kernels is much of a restart.
    _take_a_step(PRESETS["tiny"])
# Otherwise each trainer's collector would write to, and so copy, every page of objects.
gc.collect()
gc.freeze()
# And each would copy the pages that those steps have freed, as it came to use them.
ctypes.CDLL(None).malloc_trim(0)
