"""An optimizer that opens a step in `zero_grad` and votes on it in `step`."""

from typing import Any

import torch

from danaus.ft.manager import Manager


class OptimizerWrapper(torch.optim.Optimizer):
    """Steps `optim` only when the replicas commit. `manager.current_step()` tells the progress."""

    def __init__(self, manager: Manager, optim: torch.optim.Optimizer) -> None:
        # The base's constructor would make a second set of groups and state.
        self.manager = manager
        self.optim = optim

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.manager.start_quorum()
        self.optim.zero_grad(set_to_none)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise AssertionError("a closure would compute gradients that no replica has voted on")
        if self.manager.should_commit():
            self.optim.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the tables of hooks are the inner optimizer's."""
        if name == "optim":
            raise AttributeError(name)
        return getattr(self.optim, name)


Optimizer = OptimizerWrapper
