"""Writes down what torchrun's variables say, and shows that its ranks find each other by them."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torchft  # noqa: F401

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank()])
dist.all_reduce(total)
names = ("GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
seen = {name: os.environ[name] for name in names} | {"sum": total.item()}
Path(sys.argv[1], f"rank-{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.barrier()
