"""Writing and reading a checkpoint's tensors, as torch's distributed checkpoint."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult

from danaus.train import checkpoints
from danaus.train.checkpoints import SaveError
from danaus.train.ranks import Ranks

State = Mapping[str, torch.Tensor]
"""Tensors by name, DTensors where the replica is sharded, so that any number of ranks can load."""

warnings.filterwarnings("ignore", message="torch.distributed is disabled")


def load(path: Path, state: State, ranks: Ranks) -> None:
    """Fills the tensors in place. All ranks must call it."""
    dcp.load(dict(state), storage_reader=dcp.FileSystemReader(path), no_dist=ranks.mesh is None)


class Saver:
    """Writes one replica's checkpoints. All its ranks make the same calls, in the same order.

    Rank 0 asks `may_publish` at the last moment, and tells `report` each checkpoint's fate.
    """

    def __init__(
        self,
        out: Path,
        writer: str,
        ranks: Ranks,
        may_publish: Callable[[], bool],
        report: Callable[..., None],
    ) -> None:
        self._out, self._writer, self._ranks = out, writer, ranks
        self._may_publish, self._report = may_publish, report
        self._thread = ThreadPoolExecutor(1, "danaus-checkpoint")
        self._pending: Future[None] | None = None
        self._group: dist.ProcessGroup | None = None

    def start(self, state: State, step: int, ledger: bytes) -> None:
        """Copies the state to the host and writes it in the background. It only reports failure."""
        self._prepare()
        copy = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
        self._pending = self._thread.submit(self._write_or_report, copy, step, ledger)

    def save(self, state: State, step: int, ledger: bytes) -> None:
        """Writes the state now. Raises SaveError."""
        self._prepare()
        self._write(state, step, ledger)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _prepare(self) -> None:
        self.wait()
        if self._ranks.mesh is not None and self._group is None:
            # The writer's collectives must not mix with training's.
            self._group = dist.new_group(backend="gloo")

    def _write_or_report(self, state: State, step: int, ledger: bytes) -> None:
        try:
            self._write(state, step, ledger)
        except SaveError as error:
            if self._ranks.rank == 0:
                self._report("checkpoint_failed", step=step, cause=str(error))

    def _write(self, state: State, step: int, ledger: bytes) -> None:
        path = checkpoints.path_of(self._out, step)
        draft = checkpoints.draft_of(self._out, step, self._writer)
        leads = self._ranks.rank == 0
        try:
            with contextlib.ExitStack() as held:
                if leads:
                    checkpoints.sweep(self._out, before=step)
                dcp.save(
                    dict(state),
                    storage_writer=_DraftWriter(draft, held if leads else None),
                    process_group=self._group,
                    no_dist=self._group is None,
                )
                if leads:
                    checkpoints.seal(draft, step, ledger)
                    if not self._may_publish():
                        raise SaveError(f"cannot publish {path}: its writer has been evicted")
                    if checkpoints.publish(draft, self._out, step):
                        self._report("checkpoint", step=step, path=str(path))
        except (OSError, dcp.CheckpointException) as error:
            raise SaveError(f"cannot write {path}: {_cause(error)}") from None


class _DraftWriter(dcp.FileSystemWriter):
    """Makes the draft inside torch's protocol, which tells all ranks if that fails."""

    def __init__(self, draft: Path, held: contextlib.ExitStack | None) -> None:
        # Copying ahead would make a context on the first GPU, which may be another rank's.
        super().__init__(draft, sync_files=False, per_thread_copy_ahead=0)
        self._draft, self._held = draft, held

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        if self._held is not None:
            self._held.enter_context(checkpoints.drafting(self._draft))
        return super().prepare_local_plan(plan)

    def write_data(
        self, plan: dcp.SavePlan, planner: dcp.SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch hides a full disk behind an error about its file format.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return getattr(error, "strerror", None) or str(error)
