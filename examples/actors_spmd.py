"""Procs form a torch.distributed group, as they would under torchrun. Needs torch."""

import torch
import torch.distributed as dist

from danaus.actor import Actor, endpoint, this_host
from danaus.spmd import setup_torch_elastic_env


class Rank(Actor):
    def __init__(self) -> None:
        dist.init_process_group("gloo")

    @endpoint
    def sum_of_ranks(self) -> float:
        total = torch.tensor(float(dist.get_rank()))
        dist.all_reduce(total)
        return total.item()

    def __cleanup__(self, exc: Exception | None) -> None:
        dist.destroy_process_group()


procs = this_host().spawn_procs({"gpus": 3}, preload=("torch",), env={"GLOO_SOCKET_IFNAME": "lo"})
setup_torch_elastic_env(procs)
print(procs.spawn("ranks", Rank).sum_of_ranks.call().get().values())
procs.stop().get()
