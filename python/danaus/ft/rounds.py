"""Training in rounds: replicas take optimizer steps apart, and meet only to sync their weights.

Each fragment of the model has global weights, equal on all replicas. A round ends with the sync of
one fragment, in turn. What a replica has learnt is kept until the sync is decided, so a fault
costs the survivors only a second reduction.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from danaus.ft._buckets import DEFAULT_BUCKET_BYTES, Bucket, make_buckets
from danaus.ft._reduction import Reduction
from danaus.ft._tensors import sharded, sharding
from danaus.ft.member import Commit, Member, Replay, Step

__all__ = ["DiLoCo", "InnerStep", "LocalSGD"]

_OUTER_RATE, _OUTER_MOMENTUM = 0.7, 0.9

_Optimizer = torch.optim.Optimizer


@dataclass(frozen=True)
class InnerStep:
    step: int
    """Optimizer steps before this one, for the schedule."""
    batch: int | None
    """The microbatch to train on; None without a ledger."""


class _Weights:
    """One bucket's global weights, and what a sync sends and receives for them."""

    def __init__(self, bucket: Bucket, quantize: bool) -> None:
        self.bucket = bucket
        self.agreed, self.sent, self.result = (bucket.new_flat() for _ in range(3))
        # What rounding has lost so far, and the same once the pending sync has committed.
        self.residuals = [
            torch.zeros_like(self.agreed.whole, dtype=torch.float32) for _ in range(2 * quantize)
        ]
        self.reset()

    def reset(self) -> None:
        torch._foreach_copy_(self.agreed.views, self.bucket.shards())

    def restore(self) -> None:
        torch._foreach_copy_(self.bucket.shards(), self.agreed.views)

    def measure(self, as_difference: bool) -> None:
        torch._foreach_copy_(self.sent.views, self.bucket.shards())
        if as_difference:
            torch.sub(self.agreed.whole, self.sent.whole, out=self.sent.whole)

    def reduce(self, reduction: Reduction, weight: int) -> None:
        sent, result = self.sent.whole if weight else None, self.result.whole
        if not self.residuals:
            reduction.average(sent, result, weight, scale=weight)
            return
        residual, next_residual = self.residuals if weight else (None, None)
        work = reduction.group.allreduce_quantized(
            sent,
            result,
            residual=residual,
            next_residual=next_residual,
            op="avg",
            scale=weight,
            weight=weight,
        )
        reduction.works.append(work)


@dataclass(frozen=True)
class _Taken:
    """An inner step that no commit has carried yet."""

    batch: int | None
    tokens: int
    loss: float | None


class _Rounds:
    _sends_differences = True

    def __init__(
        self,
        member: Member,
        fragments: Sequence[Iterable[torch.Tensor]],
        sync_every: int,
        delay: int,
        alpha: float,
        quantize: bool,
        bucket_bytes: int,
        ledger: bool,
        late_joins: bool,
    ) -> None:
        groups = [list(dict.fromkeys(fragment)) for fragment in fragments]
        if not groups or not all(groups):
            raise ValueError("there must be at least one fragment, and a parameter in each")
        if len({p for group in groups for p in group}) < sum(map(len, groups)):
            raise ValueError("a parameter is in more than one fragment")
        if sync_every < len(groups) or sync_every % len(groups):
            raise ValueError(
                f"sync_every must be a multiple of the number of fragments, {len(groups)},"
                f" not {sync_every}"
            )
        length = sync_every // len(groups)
        if not 0 <= delay < length:
            raise ValueError(f"the delay must be below the {length} steps of a round, not {delay}")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
        self._member, self._delay, self._alpha, self._ledger = member, delay, alpha, ledger
        self._length = length
        self._fragments = [
            [_Weights(bucket, quantize) for bucket in make_buckets(group, bucket_bytes)]
            for group in groups
        ]
        self._weights = [weights for fragment in self._fragments for weights in fragment]
        self.global_weights = {
            parameter: view
            for weights in self._weights
            for parameter, view in zip(weights.bucket.parameters, weights.agreed.views, strict=True)
        }
        """For each parameter, this rank's shard as of the last sync."""
        self._taken: list[_Taken] = []
        # How many of those were taken while the last sync was under way.
        self._late = 0
        # How many of them the measured weights hold, and whether all fragments were measured.
        self._measured: tuple[int, bool] | None = None
        self._reduction: Reduction | None = None
        self._deal: int | None = None
        self._cut_short = False
        # The optimizer steps that this replica has got to, which a joiner gets from its donor.
        self._reached = torch.zeros(1, dtype=torch.int64, device="cpu")
        reached = (lambda: int(self._reached)) if late_joins else None
        if late_joins:
            member.register_tensors({"danaus.reached": self._reached})
        replay = Replay(
            self._result, self._replay, rounds=True, healed=self._start_afresh, reached=reached
        )
        member.set_terms(microbatches=int(ledger), steps_per_commit=length, replay=replay)
        named = {f"danaus.global.{i}": w.agreed.whole for i, w in enumerate(self._weights)}
        member.register_tensors(named, shared=True)

    def begin(self) -> InnerStep | None:
        """The next inner step, or None once the run is over. It is the same until `end`.

        It joins and heals as need be, so call it before the forward pass.
        """
        while (step := self._current(self._member.begin())) and not self._left(step):
            self._sync()
        if not self._member.goes_on():
            self._start_afresh()
            return None
        assert step is not None
        # A microbatch that is tried again here may make the round longer.
        done = min(self._done(step), self._length - 1)
        self._reached.fill_(step.optimizer_steps + done)
        batch = step.batches[len(self._taken)] if self._ledger else None
        return InnerStep(step.optimizer_steps + done, batch)

    def end(self, *, tokens: int = 0, loss: float | None = None) -> Commit | None:
        """Call it after each inner optimizer step. It gives the commit if a sync has ended.

        `tokens` are the whole replica's. Replicas are weighted by them, or else by their steps.
        With a ledger, a `loss` that is not finite spoils the round, and names its microbatch.
        """
        step = self._current(self._member.begin())
        if step is None or not self._left(step):
            return None
        batch = step.batches[len(self._taken)] if self._ledger else None
        self._taken.append(_Taken(batch, tokens, loss))
        self._reached.fill_(step.optimizer_steps + min(self._done(step), self._length))
        if not self._left(step):
            return self._sync()
        if self._left(step) == self._delay and not step.last:
            step = self._current(self._member.refresh())
            if step is not None and self._taken and not step.last:
                self._reduce(step)
        return None

    def sync(self) -> Commit | None:
        """Ends the round now, on this replica. It still waits for the others."""
        if self._current(self._member.begin()) is None:
            return None
        self._cut_short = True
        return self._sync()

    def reset(self) -> None:
        """Makes the parameters the global weights, as after initialising them."""
        for weights in self._weights:
            weights.reset()

    def restore(self) -> None:
        """Sets the parameters to the global weights, as after loading those from a checkpoint."""
        for weights in self._weights:
            weights.restore()

    def _outer_step(self, index: int) -> None:
        """Moves a fragment's global weights by its result. It may overwrite the parameters."""
        raise NotImplementedError

    def _current(self, step: Step | None) -> Step | None:
        if step is not None and step.deal != self._deal:
            if self._deal is not None and self._taken:
                self._start_afresh()
                self._member.clear_nonfinite()
                # With no ledger the data is gone, so there is nothing to do again.
                self._cut_short = not self._ledger
            self._deal = step.deal
        return step

    def _done(self, step: Step) -> int:
        return step.missed + len(self._taken) - self._late

    def _left(self, step: Step) -> int:
        if self._cut_short or not step.contributing:
            return 0
        due = self._late + (step.length if step.last else self._length)
        if self._ledger:
            # A delay has us lease a whole round ahead, and the last round may be shorter.
            due = min(due, len(step.batches)) if self._delay else len(step.batches)
        return due - step.missed - len(self._taken)

    def _synced(self, step: Step) -> Sequence[int]:
        count = len(self._fragments)
        return range(count) if step.last else [step.number % count]

    def _reduce(self, step: Step) -> Reduction:
        """Starts the sync of this epoch, unless it is under way."""
        measured = self._measured
        # Steps that come after the measure belong to the next sync, if there is one.
        stale = (
            measured is None
            or measured[1] != step.last
            or ((step.last or not self._delay) and measured[0] != len(self._taken))
        )
        if self._reduction and self._reduction.epoch == step.epoch and not stale:
            return self._reduction
        self._abandon_reduction()
        synced = [weights for i in self._synced(step) for weights in self._fragments[i]]
        if stale:
            self._measured = len(self._taken), step.last
            for weights in synced:
                weights.measure(self._sends_differences)
        self._reduction = Reduction(self._member, step)
        carried = self._carried
        weight = sum(taken.tokens for taken in carried) or len(carried) or int(step.contributing)
        for weights in synced:
            weights.reduce(self._reduction, weight)
        return self._reduction

    @property
    def _carried(self) -> list[_Taken]:
        return self._taken[: self._measured[0]] if self._measured else []

    def _sync(self) -> Commit | None:
        """None if the run is over, or if there are more steps to take first."""
        while (step := self._current(self._member.refresh())) is not None and not self._left(step):
            reduction, carried = self._reduce(step), self._carried
            partly = self._ledger and (self._delay or self._cut_short or step.missed)
            tokens = sum(taken.tokens for taken in carried)
            used, guilty = len(carried) if partly else None, self._culprit() is not None
            decision = reduction.vote(self._culprit, tokens, self._loss, used, guilty)
            self._reduction = None
            if decision.commit:
                self._apply(step)
                del self._taken[: len(carried)]
                self._late, self._measured, self._cut_short = len(self._taken), None, False
                return decision.commit
        return None

    def _loss(self) -> float | None:
        known = [(t.loss, t.tokens or 1) for t in self._carried if t.loss is not None]
        return sum(x * n for x, n in known) / sum(n for _, n in known) if known else None

    def _culprit(self) -> int | None:
        spoiled = (t for t in self._carried if t.loss is not None and not math.isfinite(t.loss))
        return next((taken.batch for taken in spoiled), None)

    def _apply(self, step: Step) -> None:
        # The run ends with equal weights everywhere.
        alpha = 0.0 if step.last else self._alpha
        for index in self._synced(step):
            fragment = self._fragments[index]
            for weights in fragment if alpha else []:
                weights.measure(as_difference=False)
            self._outer_step(index)
            for weights in fragment:
                weights.restore()
                if alpha:
                    torch._foreach_lerp_(weights.bucket.shards(), weights.sent.views, alpha)
                if step.contributing:
                    weights.residuals.reverse()

    def _result(self, commits: int) -> list[torch.Tensor]:
        return [w.result.whole for w in self._fragments[commits % len(self._fragments)]]

    def _replay(self, commits: int) -> None:
        self._outer_step(commits % len(self._fragments))

    def _abandon_reduction(self) -> None:
        reduction, self._reduction = self._reduction, None
        if reduction:
            reduction.abandon()

    def _start_afresh(self) -> None:
        """Forgets all that this replica has learnt since the last syncs."""
        self._abandon_reduction()
        self.restore()
        for weights in self._weights:
            for residual in weights.residuals:
                residual.zero_()
        self._taken.clear()
        self._late, self._measured, self._cut_short = 0, None, False


class LocalSGD(_Rounds):
    """Averages the replicas' weights at each `sync_every` steps. Its loop is `DiLoCo`'s."""

    def __init__(
        self,
        member: Member,
        parameters: Iterable[torch.Tensor],
        *,
        sync_every: int,
        quantize: bool = False,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        ledger: bool = True,
        late_joins: bool = False,
    ) -> None:
        super().__init__(
            member, [parameters], sync_every, 0, 0.0, quantize, bucket_bytes, ledger, late_joins
        )
        # Eight bits are enough for a change of the weights, but not for the weights.
        self._sends_differences = quantize

    def _outer_step(self, index: int) -> None:
        for weights in self._fragments[index]:
            if self._sends_differences:
                weights.agreed.whole.sub_(weights.result.whole)
            else:
                weights.agreed.whole.copy_(weights.result.whole)


class DiLoCo(_Rounds):
    """Streaming DiLoCo: an outer optimizer steps by how far the replicas have moved on average.

        sync = DiLoCo(member, [model.parameters()], sync_every=20)
        while (inner := sync.begin()) is not None:
            ...                     # forward and backward on inner.batch; the inner optimizer
            sync.end(tokens=tokens, loss=loss)

    It registers the global weights and the outer optimizer with `member`, and sets the parameters
    after a heal. Register the inner optimizer and the schedule, as local. The run's last commit
    syncs every fragment.

    Args:
        fragments: Each one's parameters. They take turns, so each is synced every `sync_every`.
        outer: A function that makes a fragment's optimizer over the tensors that it is given, or a
            list of optimizers over the fragments' own parameters. None is SGD with rate 0.7 and
            Nesterov momentum 0.9.
        delay: Inner steps that are taken while a sync is under way.
        alpha: The share of its own weights that a replica keeps after a sync.
        quantize: Sends 8 bits a weight, and adds what rounding loses to the next sync.
        ledger: Whether the Lighthouse deals out microbatches.
        late_joins: A healed replica takes the rest of the round that is under way, instead of
            waiting for the next. It skips steps, so the schedule must follow `InnerStep.step`.
    """

    def __init__(
        self,
        member: Member,
        fragments: Sequence[Iterable[torch.Tensor]],
        outer: Callable[[list[torch.Tensor]], _Optimizer] | Sequence[_Optimizer] | None = None,
        *,
        sync_every: int,
        delay: int = 0,
        alpha: float = 0.0,
        quantize: bool = False,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        ledger: bool = True,
        late_joins: bool = False,
    ) -> None:
        if isinstance(outer, Sequence) and len(outer) != len(fragments):
            raise ValueError(
                f"{len(fragments)} fragments cannot have {len(outer)} outer optimizers"
            )
        super().__init__(
            member, fragments, sync_every, delay, alpha, quantize, bucket_bytes, ledger, late_joins
        )
        self.outer_momentum: dict[torch.Tensor, torch.Tensor] = {}
        """For each parameter, this rank's shard of the default outer optimizer's momentum."""
        self._momentum: dict[_Weights, torch.Tensor] = {}
        self._over_parameters = isinstance(outer, Sequence)
        self._optimizers: Sequence[_Optimizer] = []
        if outer is None:
            self._make_momentum()
        elif isinstance(outer, Sequence):
            self._optimizers = outer
        else:
            self._optimizers = [
                outer([view for weights in fragment for view in weights.agreed.views])
                for fragment in self._fragments
            ]
        for i, optimizer in enumerate(dict.fromkeys(self._optimizers)):
            member.register(
                f"danaus.outer.{i}", optimizer.load_state_dict, optimizer.state_dict, shared=True
            )

    def _make_momentum(self) -> None:
        for i, weights in enumerate(self._weights):
            flat = weights.bucket.new_flat()
            self._momentum[weights] = flat.whole.zero_()
            self.outer_momentum.update(zip(weights.bucket.parameters, flat.views, strict=True))
            self._member.register_tensors({f"danaus.momentum.{i}": flat.whole}, shared=True)

    def _outer_step(self, index: int) -> None:
        fragment = self._fragments[index]
        if not self._optimizers:
            for weights in fragment:
                change, momentum = weights.result.whole, self._momentum[weights]
                momentum.mul_(_OUTER_MOMENTUM).add_(change)
                change.add_(momentum, alpha=_OUTER_MOMENTUM)
                weights.agreed.whole.add_(change, alpha=-_OUTER_RATE)
        elif self._over_parameters:
            for weights in fragment:
                weights.restore()
            targets = [p for weights in fragment for p in weights.bucket.parameters]
            self._step_optimizer(index, targets)
            for weights in fragment:
                weights.reset()
        else:
            self._step_optimizer(index, [v for weights in fragment for v in weights.agreed.views])

    def _step_optimizer(self, index: int, targets: list[torch.Tensor]) -> None:
        optimizer = self._optimizers[index]
        # One optimizer may serve several fragments, whose inner gradients it must not see.
        others = [p for group in optimizer.param_groups for p in group["params"]]
        inner_gradients = {tensor: tensor.grad for tensor in [*others, *targets]}
        for tensor in others:
            tensor.grad = None
        changes = [view for weights in self._fragments[index] for view in weights.result.views]
        for target, change in zip(targets, changes, strict=True):
            target.grad = sharded(change, sharding(target))
        optimizer.step()
        for tensor, gradient in inner_gradients.items():
            tensor.grad = gradient
