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
        self,
        parameters: Iterable[torch.nn.Parameter],
        steps: int,
        peak: float,
        ranks: Ranks,
        clip: float = MAX_NORM,
    ) -> None:
        self._parameters = list(parameters)
        self._steps, self._peak, self._ranks = steps, peak, ranks
        self._clip = clip or math.inf
        self._weights = [shard(parameter) for parameter in self._parameters]
        self.means = [torch.empty_like(weight) for weight in self._weights]
        self.squares = [torch.empty_like(weight) for weight in self._weights]

    def initialize(self) -> None:
        for moment in self.means + self.squares:
            moment.zero_()

    def update(self, step: int) -> torch.Tensor:
        """Applies `.grad` as the update that follows `step` others. All ranks must call it.

        Changes nothing, and gives False, if the gradient is not finite. It waits for no GPU.
        """
        # A part of a model that text does not reach, such as a vision tower, has no gradient.
        used = {at: shard(p.grad) for at, p in enumerate(self._parameters) if p.grad is not None}
        gradients = list(used.values())
        norm = self._norm(gradients)
        finite = norm.isfinite()
        # The kernel divides by this in the same pass, which clips for nothing.
        divisor: torch.Tensor | None = (norm / self._clip).clamp(min=1).float()
        if norm.is_cpu and not finite:
            return finite
        if norm.is_cpu and norm <= self._clip:
            divisor = None
        adamw(
            [self._weights[at] for at in used],
            gradients,
            [self.means[at] for at in used],
            [self.squares[at] for at in used],
            [],
            list(torch.full((len(gradients),), float(step), device=norm.device).unbind()),
            fused=True,
            grad_scale=divisor,
            found_inf=None if norm.is_cpu else (~finite).float(),
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=learning_rate(step, self._steps, self._peak),
            weight_decay=WEIGHT_DECAY,
            eps=EPSILON,
            maximize=False,
        )
        return finite

    def _norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        square = torch.stack(torch._foreach_norm(gradients)).double().square().sum()
        self._ranks.add_up(square)
        return square.sqrt()
