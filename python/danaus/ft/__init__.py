"""Training that goes on when replicas fail, under torchft's names and under Danaus's own.

Names load on first use, so that a process that only runs a Lighthouse does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from danaus.ft.data import DistributedSampler
    from danaus.ft.ddp import DistributedDataParallel
    from danaus.ft.manager import Manager
    from danaus.ft.optim import Optimizer
    from danaus.ft.process_group import (
        ProcessGroupBabyNCCL,
        ProcessGroupBabyXCCL,
        ProcessGroupGloo,
        ProcessGroupNCCL,
        ProcessGroupXCCL,
    )

__all__ = [
    "DistributedDataParallel",
    "DistributedSampler",
    "Manager",
    "Optimizer",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupXCCL",
]

_HOMES = dict.fromkeys(__all__, "process_group") | {
    "DistributedDataParallel": "ddp",
    "DistributedSampler": "data",
    "Manager": "manager",
    "Optimizer": "optim",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    # torchft's users reach submodules as attributes, after a bare import.
    submodule = f"{__name__}.{name}"
    try:
        return importlib.import_module(submodule)
    except ModuleNotFoundError as error:
        if error.name != submodule:
            raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
