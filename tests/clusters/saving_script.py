"""Trains until SIGTERM, then saves and exits. Started again, it takes one more step."""

import signal
import sys
import threading
from pathlib import Path

import torch

from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member

saved, notice = Path(sys.argv[1], "saved"), threading.Event()
signal.signal(signal.SIGTERM, lambda *_: notice.set())
weight = torch.nn.Parameter(torch.ones(1))
member = Member.from_environment()
member.register_tensors({"weight": weight}, shared=True)
sync = DataParallel(member, [weight], lambda step: None)
while sync.step(lambda number: (weight.sum(), 1)) and not saved.exists():
    if notice.wait(0.05):
        saved.touch()
        break
member.close()
