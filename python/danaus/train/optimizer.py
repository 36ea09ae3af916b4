"""AdamW with clipping, warm-up and decay."""

import math
from collections.abc import Iterable

import torch
from torch.optim.adamw import adamw

from danaus.train.ranks import Ranks, shard

BETAS = (0.9, 0.95)
EPSILON = 1e-8
WEIGHT_DECAY = 0.1
MAX_NORM = 1.0
_LONGEST_WARM_UP = 2000
_LAST_RATE = 0.1


def learning_rate(step: int, steps: int, peak: float) -> float:
    """The rate of the update that follows `step` others: a ramp, then half a cosine."""
    warm_up = min(steps // 10, _LONGEST_WARM_UP)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return peak * (_LAST_RATE + (1 - _LAST_RATE) * cosine)


class Optimizer:
    """Updates this rank's shards. The moments are its only state: all else follows from the step,
    so a heal or a checkpoint that has them and the step has the schedule too.
    """

    def __init__(
        self, parameters: Iterable[torch.nn.Parameter], steps: int, peak: float, ranks: Ranks
    ) -> None:
        self._parameters = list(parameters)
        self._steps, self._peak, self._ranks = steps, peak, ranks
        self._weights = [shard(parameter) for parameter in self._parameters]
        self.means = [torch.empty_like(weight) for weight in self._weights]
        self.squares = [torch.empty_like(weight) for weight in self._weights]

    def initialize(self) -> None:
        for moment in self.means + self.squares:
            moment.zero_()

    def update(self, step: int) -> bool:
        """Applies `.grad` as the update that follows `step` others. All ranks must call it.

        Changes nothing, and returns False, if the gradient is not finite.
        """
        gradients = [shard(p.grad) for p in self._parameters if p.grad is not None]
        norm = self._norm(gradients)
        if not math.isfinite(norm):
            return False
        adamw(
            self._weights,
            gradients,
            self.means,
            self.squares,
            [],
            list(torch.full((len(gradients),), float(step)).unbind()),
            fused=True,
            # The kernel divides by this in the same pass, which clips for nothing.
            grad_scale=torch.tensor(norm / MAX_NORM) if norm > MAX_NORM else None,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=learning_rate(step, self._steps, self._peak),
            weight_decay=WEIGHT_DECAY,
            eps=EPSILON,
            maximize=False,
        )
        return True

    def _norm(self, gradients: list[torch.Tensor]) -> float:
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        square = norms.double().square().sum()
        self._ranks.add_up(square)
        return math.sqrt(square.item())
