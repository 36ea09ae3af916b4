"""torchft's LocalSGD and DiLoCo: contexts that sync from a hook on the inner optimizer's step.

They take a plain optimizer and a plain model. The manager's step counts syncs. `danaus.ft.rounds`
does the work, and can also deal out the data.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from danaus.errors import ClosedError
from danaus.ft import rounds
from danaus.ft._buckets import DEFAULT_BUCKET_BYTES
from danaus.ft.manager import Manager


class _Hooked:
    def __init__(
        self, manager: Manager, optimizer: Optimizer, engine: rounds.LocalSGD | rounds.DiLoCo
    ) -> None:
        self._manager, self._optimizer, self._engine = manager, optimizer, engine
        self._hooks: list[RemovableHandle] = []
        self._rewind: Callable[[], None] | None = None
        manager._global_weights = engine.global_weights

    def __enter__(self) -> Self:
        voter = self._manager._voter
        voter.loop["in_step"] = False
        self._begin()
        # A loop that counts a step before it takes it, as TorchTitan's does, would now count the
        # donor's step again. So the donor's counters are loaded again where it saved them.
        self._rewind = voter._state.bookmark() if voter.loop["in_step"] else None
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._before_step),
            self._optimizer.register_step_post_hook(self._after_step),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _begin(self) -> None:
        if self._engine.begin() is None:
            raise ClosedError("the Lighthouse has ended the run")
        self._manager._follow_round()

    def _before_step(self, *_: Any) -> None:
        """Joiners get the state here, and not after the step, where the schedule lags behind."""
        if rewind := self._rewind:
            self._rewind = None
            rewind()
        self._manager._voter.loop["in_step"] = True
        heals = self._manager._voter.heals
        self._begin()
        if self._manager._voter.heals != heals:
            self._optimizer.zero_grad()  # They belong to the weights that were replaced.

    def _after_step(self, *_: Any) -> None:
        self._engine.end()


class LocalSGD(_Hooked):
    """Averages the parameters at each `sync_every` steps; never buffers or optimizer state."""

    def __init__(
        self, manager: Manager, model: nn.Module, optimizer: Optimizer, sync_every: int
    ) -> None:
        if sync_every < 1:
            raise AssertionError(f"sync_every must be at least 1, not {sync_every}")
        engine = rounds.LocalSGD(
            manager._voter, model.parameters(), sync_every=sync_every, ledger=False
        )
        super().__init__(manager, optimizer, engine)

    def sync(self) -> None:
        """Averages now."""
        self._engine.sync()


class DiLoCo(_Hooked):
    """Streaming DiLoCo: the fragments take turns, so each is synced every `sync_every` steps.

    Args:
        outer_optimizer: One, or one for each fragment, over the model's own parameters.
        bucket_cap_mb: The largest reduction. Pseudo-gradients always travel in buckets.
        should_quantize: Sends 8 bits a weight, and adds what rounding loses to the next sync.
        fragment_sync_delay: Inner steps that are taken while a sync is under way.
        fragment_update_alpha: The share of its own weights that a replica keeps after a sync.
        backup_device, pin_memory, use_bucketization: Not needed.
    """

    def __init__(
        self,
        manager: Manager,
        model_fragments: Sequence[nn.Module],
        inner_optimizer: Optimizer,
        outer_optimizer: Optimizer | Sequence[Optimizer],
        sync_every: int,
        backup_device: torch.device | None = None,
        pin_memory: bool = True,
        use_bucketization: bool = False,
        bucket_cap_mb: float | None = None,
        should_quantize: bool = False,
        fragment_sync_delay: int = 0,
        fragment_update_alpha: float = 0.0,
    ) -> None:
        if manager._use_async_quorum:
            raise ValueError("DiLoCo needs a Manager with use_async_quorum=False")
        if not isinstance(outer_optimizer, Sequence):
            outer_optimizer = [outer_optimizer] * len(model_fragments)
        engine = rounds.DiLoCo(
            manager._voter,
            [fragment.parameters() for fragment in model_fragments],
            outer_optimizer,
            sync_every=sync_every,
            delay=fragment_sync_delay,
            alpha=fragment_update_alpha,
            quantize=should_quantize,
            bucket_bytes=int(bucket_cap_mb * 2**20) if bucket_cap_mb else DEFAULT_BUCKET_BYTES,
            ledger=False,
        )
        super().__init__(manager, inner_optimizer, engine)
