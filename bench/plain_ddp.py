"""The baseline: PyTorch's DDP over Gloo, which torchrun restarts from a checkpoint.

Usage: torchrun ... plain_ddp.py OUT CHECKPOINT_EVERY (0 for never)
"""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from peer_llama import Llama, report, report_start


def train(out: Path, checkpoint_every: int) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    report_start(out, rank)
    # torchrun's store outlives a restart, with the addresses of the dead in it.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    llama, done = Llama(out, rank), 0
    checkpoint = out / "checkpoint.pt"
    if checkpoint.exists():
        state = torch.load(checkpoint)
        llama.load_state_dict(state)
        done = state["step"]
    wrapped = torch.nn.parallel.DistributedDataParallel(llama.model)
    for step in itertools.count(done + 1):
        llama.optimizer.zero_grad()
        llama.backward(wrapped)
        llama.clip()
        llama.optimizer.step()
        if rank == 0:
            report(out, "commit", step=step, replicas=list(range(size)), tokens=size * llama.tokens)
            if checkpoint_every and step % checkpoint_every == 0:
                torch.save(llama.state_dict() | {"step": step}, out / "partial.pt")
                (out / "partial.pt").replace(checkpoint)


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]))
