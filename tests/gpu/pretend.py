"""Has Danaus take the CPU's floating-point tensors for a stand-in's GPU's.

torch still computes on the CPU. All that is Danaus's own takes the way that it would on a GPU.
"""

import torch

from danaus import _device, _gpu


def to_have_gpu(index):
    device = index % len(_device.open()["devices"])
    torch.Tensor.is_cpu = property(lambda tensor: not tensor.is_floating_point())
    _gpu.holds = torch.Tensor.is_floating_point
    _gpu.place_of = lambda tensor: (device, 0)
    _gpu.settle = lambda tensor: None
