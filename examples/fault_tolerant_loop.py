"""A loop of your own that loses no step and no sample when a replica dies.

danaus launch --replicas 3 --fault kill --fault-every 1s examples/fault_tolerant_loop.py
"""

import os

import torch

from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member
from danaus.ft.sampler import LedgerSampler

STEPS = int(os.environ.get("STEPS", 2000))

torch.manual_seed(0)
inputs = torch.randn(4096, 8)
targets = inputs.sin().sum(dim=1, keepdim=True)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with Member.from_environment() as member:
    member.register("model", model.load_state_dict, model.state_dict, shared=True)
    member.register("optimizer", optimizer.load_state_dict, optimizer.state_dict, shared=True)
    sync = DataParallel(member, model.parameters(), lambda step: optimizer.step())
    sampler = LedgerSampler(inputs, member, batch_size=32)

    def forward(number: int) -> tuple[torch.Tensor, int]:
        rows = sampler.indices(number)
        return torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows]), len(rows)

    while member.step < STEPS and (commit := sync.step(forward)):
        if commit.step % 100 == 0:
            print(f"step {commit.step}: loss {commit.loss}, replicas {commit.replicas}")
