"""Trains with torchft's API until some replica has seen the file `enough`.

A replica that finds the file `stick-REPLICA-INCARNATION` leaves, and hangs as it cleans up.
"""

import os
import sys
import threading
from pathlib import Path

import torch
import torchft


class StickyGroup(torchft.ProcessGroupGloo):
    def abort(self, errored=True):
        threading.Event().wait()


folder, replica = Path(sys.argv[1]), os.environ["REPLICA_GROUP_ID"]
model = torch.nn.Linear(8, 1)
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(),
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=1,
    replica_id=replica,
)
wrapped = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
while True:
    if (folder / f"stick-{replica}-{os.environ['DANAUS_INCARNATION']}").exists():
        manager.shutdown()
        StickyGroup().abort()
    optimizer.zero_grad()
    wrapped(torch.randn(4, 8)).square().mean().backward()
    enough = torch.tensor([float((folder / "enough").exists())])
    manager.allreduce(enough).wait()
    before = manager.current_step()
    optimizer.step()
    if manager.current_step() > before and enough.item() > 0:
        break
(folder / f"weights-{replica}").write_text(repr(model.weight.tolist()))
manager.shutdown()
