"""A sampler on the Lighthouse's ledger: whatever fails, each sample is trained on once an epoch."""

from collections.abc import Iterator, Sized

import torch

from danaus.ft._tensors import derive_seed
from danaus.ft.member import Member

__all__ = ["LedgerSampler"]


class LedgerSampler(torch.utils.data.Sampler[list[int]]):
    """Turns microbatch numbers into indices of a data set.

    The epochs, each a permutation of the whole set, lie end to end, and microbatch `n` is the n-th
    run of `batch_size` samples. So none is dropped or repeated at an epoch's end. A replica's ranks
    share each microbatch evenly.

    With `DataParallel` or `DiLoCo`, call `indices` for the number that they give. In a loop that
    votes by itself, as one on `Manager` does, make the sampler before the first step and give it to
    a DataLoader as `batch_sampler`, with no workers: each step then draws its own microbatch, and
    one that did not commit is drawn again.
    """

    def __init__(
        self,
        dataset: Sized,
        member: Member,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if not len(dataset):
            raise ValueError("the data set is empty")
        if batch_size < 1 or batch_size % member.ranks:
            raise ValueError(
                f"batch_size must be a multiple of the replica's {member.ranks} ranks,"
                f" not {batch_size}"
            )
        self._size, self._member, self._batch_size = len(dataset), member, batch_size
        self._shuffle, self._seed = shuffle, seed
        self._orders: dict[int, torch.Tensor] = {}
        member.use_ledger()

    def indices(self, number: int) -> list[int]:
        """This rank's share of a microbatch."""
        if number < 0:
            raise ValueError(f"there is no microbatch {number}")
        share = self._batch_size // self._member.ranks
        at = number * self._batch_size + self._member.rank * share
        found: list[int] = []
        while len(found) < share:
            epoch, start = divmod(at + len(found), self._size)
            found += self._order(epoch)[start : start + share - len(found)].tolist()
        return found

    def epoch(self, number: int) -> int:
        """The epoch in which a microbatch starts."""
        return number * self._batch_size // self._size

    def __iter__(self) -> Iterator[list[int]]:
        """One item for each attempt at a step, until the run is over.

        It is larger when another replica's non-finite microbatch is tried again here. A replica
        that is not contributing gets microbatch 0, whose gradient goes nowhere.
        """
        drawn = None
        while (step := self._member.begin()) is not None:
            if step is drawn:
                raise RuntimeError(
                    "a step's data is known only once the step before is decided:"
                    " draw one item for each step, with no DataLoader workers"
                )
            drawn = step
            yield [index for number in step.batches or [0] for index in self.indices(number)]

    def _order(self, epoch: int) -> torch.Tensor:
        if epoch not in self._orders:
            # A lost replica's numbers may lie just before the newest epoch.
            self._orders = {e: order for e, order in self._orders.items() if abs(e - epoch) == 1}
            self._orders[epoch] = self._permutation(epoch)
        return self._orders[epoch]

    def _permutation(self, epoch: int) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(self._size)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, epoch))
        return torch.randperm(self._size, generator=generator)
