"""Data-parallel training, written for torchft. It runs unchanged on torchft and on Danaus.

Try: danaus launch --compat --replicas 2 examples/torchft_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchft import (
    DistributedDataParallel,
    DistributedSampler,
    Manager,
    Optimizer,
    ProcessGroupGloo,
)

REPLICA = int(os.environ.get("REPLICA_GROUP_ID", 0))
REPLICAS = int(os.environ.get("NUM_REPLICA_GROUPS", 1))
STEPS = int(os.environ.get("STEPS", 60))


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs = torch.randn(1024, 16)
    dataset = TensorDataset(inputs, (inputs @ torch.randn(16, 4)).argmax(dim=1))
    sampler = DistributedSampler(dataset, replica_rank=REPLICA, num_replica_groups=REPLICAS)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    adam = torch.optim.AdamW(model.parameters(), lr=0.01)

    def state_dict():
        return {"model": model.state_dict(), "optimizer": adam.state_dict()}

    def load_state_dict(state):
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["optimizer"])

    manager = Manager(
        pg=ProcessGroupGloo(),
        load_state_dict=load_state_dict,
        state_dict=state_dict,
        min_replica_size=1,
        replica_id=f"ddp_{REPLICA}",
        init_sync=False,
    )
    replicated = DistributedDataParallel(manager, model)
    optimizer = Optimizer(manager, adam)

    while manager.current_step() < STEPS:
        for batch, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(replicated(batch), labels)
            loss.backward()
            optimizer.step()
            print(f"step {manager.current_step()} loss {loss.item():.7f}", flush=True)
            if manager.current_step() >= STEPS:
                break
    manager.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
