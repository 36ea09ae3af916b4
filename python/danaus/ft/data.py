"""Fixed shards of a data set. `danaus.ft.sampler` has a sampler that loses no samples to faults."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils import data

_T = TypeVar("_T")


class DistributedSampler(data.DistributedSampler[_T]):
    """Torch's sampler, with a shard for each process of each replica.

    `replica_rank` is the replica's index at launch, and `num_replicas` the number of processes in
    one replica. Shards never move, so the samples of an absent replica go unused.
    """

    def __init__(
        self,
        dataset: data.Dataset[_T],
        replica_rank: int,
        num_replica_groups: int,
        group_rank: int | None = None,
        num_replicas: int | None = None,
        **kwargs: Any,
    ) -> None:
        if group_rank is None:
            group_rank = dist.get_rank()
        if num_replicas is None:
            num_replicas = dist.get_world_size()
        if not 0 <= group_rank < num_replicas:
            raise ValueError(f"group_rank {group_rank} is not one of {num_replicas} processes")
        self.global_rank = group_rank + num_replicas * replica_rank
        self.global_world_size = num_replicas * num_replica_groups
        super().__init__(
            dataset, rank=self.global_rank, num_replicas=self.global_world_size, **kwargs
        )
