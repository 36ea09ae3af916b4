"""Data parallelism in which the survivors of a fault lose no work.

Gradients are kept apart from the result of their reduction until the step is decided. When the
contributors change, every bucket is reduced again, and only a committed result reaches `.grad`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

from danaus import _collective, _gpu
from danaus.ft._buckets import DEFAULT_BUCKET_BYTES, Bucket, Flat, make_buckets
from danaus.ft._reduction import Reduction
from danaus.ft._tensors import derive_seed, shard, sharded, sharding
from danaus.ft.member import Commit, Member, Replay, Step

__all__ = ["DataParallel"]

_Forward = Callable[[int], tuple[torch.Tensor, int]]


@dataclass
class _Part:
    """The sum of the gradients of the leaves from `start` up to `stop`."""

    start: int
    stop: int
    flat: Flat


class _Sums:
    """One bucket's gradients in this step: one sum, or with `leaves` the sums of whole subtrees."""

    def __init__(self, bucket: Bucket, leaves: int | None) -> None:
        self.bucket, self._leaves = bucket, leaves
        dtype = bucket.parameters[0].dtype
        # Sums of halves would be rounded at different nodes here and in the collective.
        self._dtype = torch.promote_types(dtype, torch.float32) if leaves else dtype
        self.result = bucket.new_flat(self._dtype)
        self._grad = self.result if self._dtype == dtype else bucket.new_flat()
        self._grads = [
            sharded(view, sharding(parameter))
            for view, parameter in zip(self._grad.views, bucket.parameters, strict=True)
        ]
        self._parts: list[_Part] = []
        self._spare: list[Flat] = []
        self.awaited = 0
        self.kept: list[torch.Tensor] = []
        """The gradients as backward left them, while they may turn out to be the result."""

    def keep(self) -> None:
        self.kept = self._detach_gradients()

    def spill(self, tokens: int) -> torch.Tensor:
        """Makes a sum of the kept gradients, which are to be added to others after all."""
        kept, self.kept = self.kept, []
        return self._add(0, kept).mul_(tokens)

    def whole_result(self) -> torch.Tensor:
        if self.kept:
            torch._foreach_copy_(self.result.views, self.kept)
            self.kept = []
        return self.result.whole

    def take(self, leaf: int) -> torch.Tensor:
        """Moves the parameters' gradients in, and gives the sum that now holds them."""
        return self._add(leaf, self._detach_gradients())

    def _detach_gradients(self) -> list[torch.Tensor]:
        gradients = [
            torch.zeros_like(view) if parameter.grad is None else shard(parameter.grad.to_dense())
            for parameter, view in zip(self.bucket.parameters, self._grad.views, strict=True)
        ]
        self.drop_grads()
        return gradients

    def _add(self, leaf: int, gradients: list[torch.Tensor]) -> torch.Tensor:
        if part := self._partner(leaf, leaf + 1):
            torch._foreach_add_(part.flat.views, gradients)
            self._widen(part, leaf, leaf + 1)
        else:
            flat = self._spare.pop() if self._spare else self.bucket.new_flat(self._dtype)
            torch._foreach_copy_(flat.views, gradients)
            part = _Part(leaf, leaf + 1, flat)
            self._parts.append(part)
        return part.flat.whole

    def reduce(self, reduction: Reduction, tokens: int) -> None:
        result = self.result.whole
        if self._leaves:
            parts = [(part.start, part.stop, part.flat.whole) for part in self._parts]
            reduction.works.append(
                reduction.group.allreduce_tree(parts, result, self._leaves, op="avg", weight=tokens)
            )
        else:
            reduction.average(self._parts[0].flat.whole if self._parts else None, result, tokens)

    def fill_grads(self) -> None:
        parameters, gradients = self.bucket.parameters, self._grads
        if self.kept:
            gradients = list(map(sharded, self.kept, map(sharding, parameters)))
        elif self._grad is not self.result:
            self._grad.whole.copy_(self.result.whole)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient

    def drop_grads(self) -> None:
        for parameter in self.bucket.parameters:
            parameter.grad = None

    def clear(self) -> None:
        self._spare += [part.flat for part in self._parts]
        self._parts.clear()
        self.kept = []

    def _partner(self, start: int, stop: int) -> _Part | None:
        """The part that those leaves are to be added to."""
        if not self._leaves:
            return self._parts[0] if self._parts else None
        for part in self._parts:
            if (part.stop == start or part.start == stop) and _collective.is_subtree(
                min(start, part.start), max(stop, part.stop), self._leaves
            ):
                return part
        return None

    def _widen(self, part: _Part, start: int, stop: int) -> None:
        part.start, part.stop = min(start, part.start), max(stop, part.stop)
        if self._leaves and (other := self._partner(part.start, part.stop)):
            part.flat.whole.add_(other.flat.whole)
            self._parts = [kept for kept in self._parts if kept is not other]
            self._spare.append(other.flat)
            self._widen(part, other.start, other.stop)


@dataclass
class _Microbatch:
    number: int
    tokens: int
    # Reading it before backward is queued would leave a GPU idle.
    loss: torch.Tensor
    # Each bucket's sum with this microbatch in it, added up: not finite if any element is not.
    probes: list[torch.Tensor]


class DataParallel:
    """Averages gradients over the replicas at each step, weighted by tokens.

        sync = DataParallel(member, model.parameters(), apply)
        while (commit := sync.step(forward)) is not None:
            ...

    Register the weights and the optimizer's state with `member`, as shared.

    Args:
        apply: Takes an optimizer step from `.grad`, given the number of steps before it. A joiner
            calls it for the steps that it missed, so it must depend on nothing but the registered
            state and `.grad`, which it may overwrite. A parameter that got no gradient gets zeros.
        microbatches: For each replica and step; with `exact`, for each step in all.
        exact: Adds the gradients in one order whoever computes them, so that any faults and any
            number of replicas give the same bits. It sets torch's thread count to `threads`, and
            seeds torch's generators from `seed` and the number before each microbatch.
        overlap: Reduces each bucket as soon as backward has filled it. Turn it off if one backward
            pass gives a parameter a gradient twice, as reentrant activation checkpoints can.
    """

    def __init__(
        self,
        member: Member,
        parameters: Iterable[torch.Tensor],
        apply: Callable[[int], object],
        *,
        microbatches: int = 1,
        exact: bool = False,
        seed: int = 0,
        threads: int = 1,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        overlap: bool = True,
    ) -> None:
        if microbatches < 1:
            raise ValueError(f"microbatches must be at least 1, not {microbatches}")
        # Backward reaches the last parameters first.
        trained = [parameter for parameter in parameters if parameter.requires_grad][::-1]
        if not trained:
            raise ValueError("no parameter requires a gradient")
        self._member, self._apply = member, apply
        self._exact, self._seed = exact, seed
        leaves = microbatches if exact else None
        self._sums = [_Sums(bucket, leaves) for bucket in make_buckets(trained, bucket_bytes)]
        self._done: list[_Microbatch] = []
        self._reduction: Reduction | None = None
        # Set during a backward pass.
        self._backward: tuple[Step, _Microbatch] | None = None
        self._taken = 0
        # On a GPU, two copies of the gradients would take a good part of a lone replica's step.
        self._may_keep = not exact and all(map(_gpu.holds, trained))
        replay = Replay(lambda _: [sums.whole_result() for sums in self._sums], self._replay)
        member.set_terms(microbatches=microbatches, exact=exact, replay=replay)
        if exact:
            torch.set_num_threads(threads)
        # The last bucket is whole only when backward is over.
        for sums in self._sums[:-1] if overlap else []:
            for parameter in sums.bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, sums))

    def step(self, forward: _Forward) -> Commit | None:
        """Computes, reduces and applies one step. None once the run is over.

        `forward` takes a microbatch's number, and gives its mean loss and the tokens that the whole
        replica has in it. It is called once for each microbatch, however often the step is redone.
        """
        member = self._member
        step = member.begin()
        deal = step.deal if step else 0
        try:
            while True:
                if step and step.deal != deal:
                    deal = step.deal
                    self._forget()
                if step is None or len(self._done) < len(step.batches):
                    if not member.goes_on():
                        return None
                    assert step is not None
                    self._compute(forward, step)
                    step = member.refresh()
                    continue
                decision = self._reduce(step).vote(self._culprit, self._tokens, self._loss)
                self._reduction = None
                if decision.commit:
                    self._update(decision.commit.step - 1)
                    return decision.commit
                step = decision.step or member.begin()
        finally:
            self._forget()

    @property
    def _tokens(self) -> int:
        return sum(done.tokens for done in self._done)

    def _loss(self) -> float | None:
        tokens = self._tokens
        return sum(d.loss.item() * d.tokens for d in self._done) / tokens if tokens else None

    def _culprit(self) -> int | None:
        if len(self._done) == 1:
            return self._done[0].number
        spoiled = (done for done in self._done if not all(p.isfinite() for p in done.probes))
        return next((done.number for done in spoiled), None)

    def _compute(self, forward: _Forward, step: Step) -> None:
        self._abandon_reduction()
        self._spill()
        number = step.batches[len(self._done)]
        if self._exact:
            self._reseed(number)
        for sums in self._sums:
            sums.drop_grads()
            sums.awaited = len(sums.bucket.parameters)
        loss, tokens = forward(number)
        if tokens < 0:
            raise ValueError(f"microbatch {number} cannot have {tokens} tokens")
        microbatch = _Microbatch(number, tokens, shard(loss).clone(), [])
        self._done.append(microbatch)
        if self._may_keep and tokens and len(step.replicas) == len(step.batches) == 1:
            loss.backward()
            for sums in self._sums:
                sums.keep()
            return
        if len(self._done) == len(step.batches):
            self._reduction = Reduction(self._member, step)
        self._backward, self._taken = (step, microbatch), 0
        try:
            # Seeding backward with the count weights the gradient at no cost.
            loss.backward(torch.full_like(loss, tokens))
            self._take_buckets(len(self._sums))
        finally:
            self._backward = None

    def _on_gradient(self, sums: _Sums, _: torch.Tensor) -> None:
        if self._backward is None:
            return
        sums.awaited -= 1
        if sums.awaited < 0:
            raise RuntimeError(
                "one backward pass gave a parameter a gradient twice: pass overlap=False"
            )
        if not sums.awaited:
            self._take_buckets(next(i for i, other in enumerate(self._sums) if other.awaited))

    def _take_buckets(self, stop: int) -> None:
        """Buckets go in order, since all replicas must reduce them in the same one."""
        assert self._backward is not None
        step, microbatch = self._backward
        for sums in self._sums[self._taken : stop]:
            total = sums.take(microbatch.number - step.first_batch)
            if len(step.batches) > 1 or self._exact:
                microbatch.probes.append(total.sum())
            if self._reduction and stop < len(self._sums):
                sums.reduce(self._reduction, self._tokens)
        self._taken = stop

    def _reduce(self, step: Step) -> Reduction:
        """Starts whatever backward has not, or everything if the members have changed since."""
        if self._reduction is None or self._reduction.epoch != step.epoch:
            self._abandon_reduction()
            self._reduction = Reduction(self._member, step)
        if len(step.replicas) == 1 and self._sums[0].kept:
            self._reduction.unreduced = [kept for sums in self._sums for kept in sums.kept]
            return self._reduction
        self._spill()
        for sums in self._sums[len(self._reduction.works) :]:
            sums.reduce(self._reduction, self._tokens)
        return self._reduction

    def _spill(self) -> None:
        for sums in self._sums:
            if sums.kept:
                self._done[0].probes.append(sums.spill(self._tokens).sum())

    def _abandon_reduction(self) -> None:
        reduction, self._reduction = self._reduction, None
        if reduction:
            reduction.abandon()

    def _forget(self) -> None:
        self._abandon_reduction()
        self._done.clear()
        for sums in self._sums:
            sums.clear()

    def _replay(self, commits: int) -> None:
        self._update(commits + self._member.optimizer_steps - self._member.step)

    def _update(self, step: int) -> None:
        for sums in self._sums:
            sums.fill_grads()
        self._apply(step)
        for sums in self._sums:
            sums.drop_grads()

    def _reseed(self, number: int) -> None:
        seed = derive_seed(self._seed, number, self._member.rank)
        # torch.manual_seed would queue a call for each backend that is not in use, for ever.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
