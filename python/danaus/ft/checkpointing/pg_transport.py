"""Checkpoints pushed through a process group's `send` and `recv`."""

from collections.abc import Callable, Iterable
from datetime import timedelta

import torch

from danaus.ft.checkpointing._parts import Arrival, to_parts
from danaus.ft.checkpointing.transport import CheckpointTransport, T
from danaus.ft.process_group import ProcessGroup

_TAG = 1


class PGTransport(CheckpointTransport[T]):
    """With `state_dict`, it receives into the tensors which that gives; else into new ones."""

    def __init__(
        self,
        pg: ProcessGroup,
        timeout: timedelta,
        device: torch.device,
        state_dict: Callable[[], object] | None = None,
    ) -> None:
        self._pg, self._state_dict = pg, state_dict

    def metadata(self) -> str:
        return "<n/a>"

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta
    ) -> None:
        *tensors, outline = to_parts(state_dict)
        parts = [*map(torch.from_numpy, tensors)]
        parts.append(torch.frombuffer(bytearray(outline), dtype=torch.uint8))
        header = [torch.tensor([step, len(parts)]), torch.tensor([len(part) for part in parts])]
        works = [self._pg.send([part], rank, _TAG) for rank in dst_ranks for part in header + parts]
        for work in works:
            work.wait(timeout)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> T:
        def receive(tensors: Iterable[torch.Tensor]) -> None:
            for work in [self._pg.recv([tensor], src_rank, _TAG) for tensor in tensors]:
                work.wait(timeout)

        def numbers(count: int) -> list[int]:
            receive([tensor := torch.empty(count, dtype=torch.int64)])
            return tensor.tolist()

        sent_step, count = numbers(2)
        if sent_step != step:
            raise RuntimeError(f"asked for the checkpoint of step {step}, but got step {sent_step}")
        arrival = Arrival(self._state_dict() if self._state_dict else None)
        receive(map(torch.from_numpy, arrival.allocate(numbers(count))))
        tree: T = arrival.tree()
        return tree
