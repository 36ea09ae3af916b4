"""One rank of one replica, from its start to the end of the run."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from danaus import _notices
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Commit, HealReport, Member
from danaus.ft.rounds import DiLoCo, LocalSGD
from danaus.replicas import Seat, faults
from danaus.train import checkpoints, device, export, model, saving, template
from danaus.train.data import Data
from danaus.train.optimizer import Optimizer
from danaus.train.ranks import Ranks, sharded_like
from danaus.train.results import Export, Result
from danaus.train.settings import Settings


class Trainer:
    """All ranks of a replica make the same calls. `report` takes events, from any thread."""

    def __init__(
        self, settings: Settings, seat: Seat, report: Callable[[dict[str, Any]], None]
    ) -> None:
        self._settings, self._seat, self._send = settings, seat, report
        torch.set_num_threads(template.threads(settings))
        self._ranks = Ranks.connect(seat, device.take(seat, settings.exact))
        # Connecting first lets the donors prepare while the model is built.
        self._member = Member(
            seat.lighthouse,
            replica=seat.replica,
            incarnation=seat.incarnation,
            rank=seat.rank,
            ranks=seat.ranks,
            on_heal=self._report_heal,
        )
        shape = settings.batch_size, settings.seq_len
        self._data = Data(settings.tokens_path, *shape, settings.seed, settings.preset.token_bytes)
        self._model = model.build(settings.preset, settings.seq_len, self._ranks)
        self._parameters = dict(self._model.named_parameters())
        self._optimizer = Optimizer(
            self._parameters.values(), settings.steps, settings.lr, self._ranks, settings.clip
        )
        self._sync = self._make_sync()
        self._computed: list[int] = []
        writer = f"{seat.replica}-{seat.incarnation}"
        self._saver = saving.Saver(
            settings.out, writer, self._ranks, self._member.confirm, self._report
        )

    def run(self) -> Result:
        """Trains until the run ends or is stopped. Afterwards it is a donor until `close`."""
        self._member.join(self._found)
        for commit in self._commits():
            self._report_discarded(commit)
            if self._is_asked_to_save(commit) or self._is_due(
                self._settings.checkpoint_every, commit
            ):
                with self._member.busy():
                    self._saver.start(self._state(), commit.step, commit.ledger)
            if self._is_due(self._settings.eval_every, commit):
                self._evaluate(commit.step)
            if _notices.leave.is_set():
                # Once this replica has left, it may publish no checkpoint.
                with self._member.busy():
                    self._saver.wait()
        self._saver.wait()
        seat, sent = self._seat, self._member.group.bytes_sent
        self._report("traffic", replica=seat.replica, rank=seat.rank, bytes_sent=sent)
        return Result(self._member.optimizer_steps, model.digest(self._model))

    def save(self) -> None:
        """Checkpoints the last commit, after `run` has returned or raised PoisonedError.

        Raises SaveError.
        """
        self._saver.save(self._state(), self._member.optimizer_steps, self._member.ledger)

    def export(self) -> Export | None:
        """Writes `model/`, and tries the model out. None but in rank 0. Raises SaveError."""
        settings, preset = self._settings, self._settings.preset
        whole = model.gathered(self._model, preset, settings.seq_len, self._ranks)
        if whole is None:
            return None
        export.write(whole, preset, settings.model_path)
        model.move_for_inference(whole, self._ranks.device)
        held_out, alone = self._data.held_out(), Ranks(device=self._ranks.device)
        return Export(
            export.evaluate(whole, held_out, settings.batch_size, alone),
            export.sample(whole, held_out[0], preset, settings.seq_len, settings.seed),
        )

    def close(self) -> None:
        self._member.close()

    def _make_sync(self) -> DataParallel | DiLoCo | LocalSGD:
        settings, member = self._settings, self._member
        member.register_tensors(self._moments(), shared=settings.sync == "ddp")
        parameters = list(self._parameters.values())
        bucket_bytes = device.bucket_bytes(self._ranks.device)
        if settings.sync == "localsgd":
            return LocalSGD(
                member,
                parameters,
                sync_every=settings.sync_every,
                bucket_bytes=bucket_bytes,
                late_joins=True,
            )
        if settings.sync == "diloco":
            return DiLoCo(
                member,
                model.fragments(self._model, settings.fragments),
                None,
                sync_every=settings.sync_every,
                delay=settings.fragment_delay,
                quantize=settings.quantize,
                bucket_bytes=bucket_bytes,
                late_joins=True,
            )
        member.register_tensors(self._parameters, shared=True)
        return DataParallel(
            member,
            parameters,
            self._optimizer.update,
            microbatches=settings.microbatches if settings.exact else settings.accumulate,
            exact=settings.exact,
            seed=settings.seed,
            bucket_bytes=bucket_bytes,
        )

    def _found(self) -> bytes | None:
        """Brings a state when no replica holds one. Gives the ledger, if from a checkpoint."""
        checkpoint = self._ranks.ask_first(self._find_checkpoint)
        if checkpoint:
            saving.load(checkpoint.path, self._state(), self._ranks)
            if not isinstance(self._sync, DataParallel):
                self._sync.restore()
            return checkpoint.ledger
        if copy := self._settings.preset.copy:
            model.load_pretrained(self._model, copy, self._ranks)
        else:
            model.initialize(self._model, self._settings.seed, self._ranks)
        self._optimizer.initialize()
        if not isinstance(self._sync, DataParallel):
            self._sync.reset()
        return None

    def _find_checkpoint(self) -> checkpoints.Checkpoint | None:
        notes: list[str] = []
        checkpoint = checkpoints.newest(self._settings.out, notes)
        for note in notes:
            self._report("checkpoint_damaged", cause=note)
        return checkpoint

    def _commits(self) -> Iterator[Commit]:
        sync = self._sync
        if isinstance(sync, DataParallel):
            yield from iter(lambda: sync.step(self._forward), None)
            return
        while (inner := sync.begin()) is not None:
            assert inner.batch is not None
            loss, tokens = self._accumulate(inner.batch)
            finite = self._optimizer.update(inner.step)
            self._model.zero_grad()
            if commit := sync.end(tokens=tokens, loss=loss.item() if finite else math.nan):
                yield commit

    def _accumulate(self, number: int) -> tuple[torch.Tensor, int]:
        """An inner step is dealt one number, which stands for all its microbatches."""
        count, losses = self._settings.accumulate, []
        for part in range(number * count, (number + 1) * count):
            loss = self._forward(part)[0] / count
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum(), count * self._settings.microbatch_tokens

    def _forward(self, number: int) -> tuple[torch.Tensor, int]:
        self._computed.append(number)
        faults.strike()
        if faults.take("comms"):
            self._member.group.close()
        sequences = self._data.microbatch(number, self._ranks.rank, self._ranks.count)
        loss = model.loss(self._model, sequences)
        if faults.take("nan"):
            loss.register_hook(lambda gradient: gradient * math.nan)
        return loss, self._settings.microbatch_tokens

    def _is_asked_to_save(self, commit: Commit) -> bool:
        """The notice reaches each rank at its own time, so it counts once all have it."""
        if not self._seat.preemptible or commit.last:
            return False
        if asked := self._member.on_all_ranks(_notices.save.is_set()):
            _notices.save.clear()
        return asked

    def _evaluate(self, step: int) -> None:
        held_out, batch_size = self._data.held_out(), self._settings.batch_size
        with self._member.busy():
            loss = export.evaluate(self._model, held_out, batch_size, self._ranks)
        if self._seat.rank == 0:
            self._report("eval", step=step, eval_loss=loss)

    def _is_due(self, every: int | None, commit: Commit) -> bool:
        """Such work falls to the lowest contributor, at the first commit to reach each multiple."""
        if every is None or commit.last or self._seat.replica != min(commit.replicas):
            return False
        return commit.step % every < self._settings.steps_per_commit

    def _state(self) -> dict[str, torch.Tensor]:
        """The committed state, under the names that it has in a checkpoint."""
        sync, parameters = self._sync, self._parameters.values()
        if isinstance(sync, DataParallel):
            return self._moments() | {f"model.{n}": p.detach() for n, p in self._parameters.items()}
        state = self._moments() | self._named("model", [sync.global_weights[p] for p in parameters])
        if isinstance(sync, DiLoCo):
            state |= self._named("outer_momentum", [sync.outer_momentum[p] for p in parameters])
        return state

    def _moments(self) -> dict[str, torch.Tensor]:
        means = self._named("exp_avg", self._optimizer.means)
        return means | self._named("exp_avg_sq", self._optimizer.squares)

    def _named(self, prefix: str, shards: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{name}": sharded_like(parameter, shard)
            for (name, parameter), shard in zip(self._parameters.items(), shards, strict=True)
        }

    def _report_discarded(self, commit: Commit) -> None:
        """Tells of microbatches computed since the last commit that are not part of this one."""
        computed, self._computed = self._computed, []
        kept = 0
        if self._seat.replica in commit.replicas:
            usual = self._settings.steps_per_commit * self._settings.accumulate
            kept = len(set(computed)) if self._settings.exact else usual
        if len(computed) > kept and self._seat.rank == 0:
            self._report(
                "work_discarded",
                replica=self._seat.replica,
                step=commit.step,
                microbatches=len(computed) - kept,
            )

    def _report_heal(self, heal: HealReport) -> None:
        if self._seat.rank == 0:
            self._report(
                "heal",
                replica=self._seat.replica,
                donors=list(heal.donors),
                step=heal.step,
                bytes=heal.bytes,
                seconds=heal.seconds,
                transport=heal.transport,
                replayed=heal.replayed,
                waited=heal.waited,
            )

    def _report(self, event: str, **fields: object) -> None:
        self._send({"t": time.time(), "event": event, **fields})
