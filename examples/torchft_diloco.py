"""Streaming DiLoCo, written for torchft. It runs unchanged on torchft and on Danaus.

Try: danaus launch --compat --replicas 2 examples/torchft_diloco.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torchft import Manager, ProcessGroupGloo
from torchft.local_sgd import DiLoCo

REPLICA = int(os.environ.get("REPLICA_GROUP_ID", 0))
SYNCS = int(os.environ.get("STEPS", 12))


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    teacher = torch.randn(16, 4)
    fragments = [nn.Sequential(nn.Linear(16, 64), nn.ReLU()), nn.Linear(64, 4)]
    model = nn.Sequential(*fragments)
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    outer = [
        torch.optim.SGD(fragment.parameters(), lr=0.7, momentum=0.9, nesterov=True)
        for fragment in fragments
    ]

    def state_dict():
        return {"model": model.state_dict(), "inner": inner.state_dict()}

    def load_state_dict(state):
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["inner"])

    manager = Manager(
        pg=ProcessGroupGloo(),
        load_state_dict=load_state_dict,
        state_dict=state_dict,
        min_replica_size=1,
        use_async_quorum=False,
        replica_id=f"diloco_{REPLICA}",
        init_sync=False,
    )
    torch.manual_seed(1 + REPLICA)
    with DiLoCo(
        manager,
        fragments,
        inner,
        outer,
        sync_every=10,
        fragment_sync_delay=2,
        fragment_update_alpha=0.25,
    ):
        while manager.current_step() < SYNCS:
            batch = torch.randn(32, 16)
            inner.zero_grad()
            loss = nn.functional.cross_entropy(model(batch), (batch @ teacher).argmax(dim=1))
            loss.backward()
            inner.step()
            print(f"step {manager.current_step()} loss {loss.item():.7f}", flush=True)
    manager.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
