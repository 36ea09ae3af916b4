"""Gives each trainer of `danaus train` a pretended GPU, and has it tell what it used."""

import ctypes
import importlib.abc
import importlib.machinery
import sys
from pathlib import Path


def _take(seat, exact):
    import torch

    import pretend

    pretend.to_have_gpu(seat.host_index)
    return torch.device("cpu")


def _rig_trainer(module):
    heal = module.Trainer._report_heal

    def report_heal(self, report):
        pinned = ctypes.c_int.in_dll(ctypes.CDLL("libstandin.so.1"), "standin_pinned_blocks")
        self._report("pinned", blocks=pinned.value)
        heal(self, report)

    module.device.take, module.Trainer._report_heal = _take, report_heal


def _rig_memory(module):
    module._gpu_memories = list


_RIGS = {"danaus.train.trainer": _rig_trainer, "danaus.train.memory": _rig_memory}


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _RIGS[module.__name__](module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _RIGS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


sys.path.append(str(Path(__file__).parents[1]))
sys.meta_path.insert(0, _Finder())
