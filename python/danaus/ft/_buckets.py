"""Packing many tensors into a few flat ones, so that each collective has much to move."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from danaus.ft._tensors import shard

DEFAULT_BUCKET_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Flat:
    whole: torch.Tensor
    views: list[torch.Tensor]
    """One for each parameter of the bucket, in the shape of its shard."""


class Bucket:
    """Parameters of one type, whose shards lie end to end in each of its flats."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters

    def shards(self) -> list[torch.Tensor]:
        return [shard(parameter) for parameter in self.parameters]

    def new_flat(self, dtype: torch.dtype | None = None) -> Flat:
        shards = self.shards()
        sizes = [local.numel() for local in shards]
        whole = shards[0].new_empty(sum(sizes), dtype=dtype)
        pieces = zip(whole.split(sizes), shards, strict=True)
        return Flat(whole, [piece.view(local.shape) for piece, local in pieces])


def make_buckets(parameters: Iterable[torch.Tensor], bucket_bytes: int) -> list[Bucket]:
    """Fills buckets in order. A parameter that is given twice, as a tied one is, counts once."""
    if bucket_bytes < 1:
        raise ValueError(f"bucket_bytes must be at least 1, not {bucket_bytes}")
    groups: list[list[torch.Tensor]] = []
    filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    for parameter in dict.fromkeys(parameters):
        size = shard(parameter).nbytes
        group, filled = filling.get(parameter.dtype, ([], 0))
        if not group or filled + size > bucket_bytes:
            group, filled = [], 0
            groups.append(group)
        group.append(parameter)
        filling[parameter.dtype] = group, filled + size
    return [Bucket(group) for group in groups]
