"""Imports TorchTitan with danaus.ft for torchft, and lets it run on a machine with no GPU.

Name it in `danaus launch --preload`, so that a restart does not pay for these imports again.
"""

import functools
import importlib
import os
import types

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import flex_attention as flex

import danaus.compat

# Procs are forked from this import only if it starts neither a GPU's driver nor Arrow's thread.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
ON_CPU = not torch.cuda.is_available()


def dense_attention(q, k, v, *, block_mask, scale=None, enable_gqa=False, return_aux=None, **_):
    """FlexAttention has no backward pass on a CPU."""
    mask = flex.create_mask(block_mask.mask_mod, len(q), 1, q.size(2), k.size(2), q.device)
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, scale=scale, enable_gqa=enable_gqa
    )
    return output if return_aux is None else (output, flex.AuxOutput())


def pose_as_a_gpu():
    torch._utils._get_available_device_type = lambda: "cpu"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cpu.get_device_name = lambda device=None: "CPU"
    torch.cpu.get_device_properties = lambda device=None: types.SimpleNamespace(total_memory=memory)
    torch.cpu.memory_stats = lambda device=None: {}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda device=None: None

    barrier = dist.barrier
    dist.barrier = functools.wraps(barrier)(lambda *a, device_ids=None, **k: barrier(*a, **k))

    attention = importlib.import_module("torchtitan.models.common.attention")
    attention.FlexAttention._compiled_flex_attn = staticmethod(dense_attention)
    attention._compiled_create_block_mask = flex.create_block_mask


def reduce_by_plain_sums(model):
    """Gloo has no PREMUL_SUM."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


danaus.compat.install()
if ON_CPU:
    pose_as_a_gpu()
importlib.import_module("torchtitan.experiments.torchft.llama3.config_registry")
