"""Checkpoints that receivers pull. Despite the name, they travel as healed state does."""

import time
from contextlib import closing
from datetime import timedelta

from danaus import _heal
from danaus.ft.checkpointing._parts import Arrival, to_parts
from danaus.ft.checkpointing.transport import CheckpointTransport, T

# An outlet publishes each key once, and a step that fails is offered again: so each has many keys.
_OFFERS = 1024


class HTTPTransport(CheckpointTransport[T]):
    """Serves a checksummed copy of the state to the job's processes.

    A receiver that comes early waits. Transfers are always chunked, whatever `num_chunks` is.
    """

    def __init__(self, timeout: timedelta, num_chunks: int) -> None:
        self._outlet = _heal.Outlet()
        self._staged: T | None = None
        self._next_key = 0

    def address(self) -> str:
        return self._outlet.address

    def metadata(self) -> str:
        return self.address()

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta
    ) -> None:
        self._staged = state_dict
        self.allow_checkpoint(step)

    def allow_checkpoint(self, step: int) -> None:
        """Offers the state that was last sent, as that of `step`."""
        key = max(self._next_key, step * _OFFERS)
        if key // _OFFERS != step:
            raise ValueError(f"step {step} is in the past, or was offered {_OFFERS} times")
        self._outlet.withdraw(key)
        self._outlet.publish(key, to_parts(self._staged))
        self._next_key = key + 1

    def disallow_checkpoint(self) -> None:
        self._outlet.withdraw(self._next_key)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> T:
        deadline = time.monotonic() + timeout.total_seconds()

        def check(started: bool) -> None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no checkpoint of step {step} came within {timeout}")

        arrival = Arrival()
        with closing(_heal.Source(metadata)) as source:
            for key in range(step * _OFFERS, (step + 1) * _OFFERS):
                source.pin(key)
                try:
                    _heal.fetch([source], key, arrival.allocate, check)
                except KeyError:
                    continue
                tree: T = arrival.tree()
                return tree
        raise RuntimeError(f"replica {src_rank} has gone past step {step}")

    def shutdown(self, wait: bool = True) -> None:
        self._outlet.close()
