"""A small training job, as a user would write it, that suffers faults on request."""

import contextlib
import ctypes
import faulthandler
import hashlib
import math
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from danaus.ft._state import Parcel
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member
from danaus.ft.rounds import DiLoCo, LocalSGD
from waiting import wait_until


@dataclass(frozen=True)
class Job:
    sync: str = "ddp"
    options: dict = field(default_factory=dict)
    """For the sync class."""
    member: dict = field(default_factory=dict)
    ranks: int = 1
    dtype: torch.dtype = torch.float64
    width: int = 24
    dropout: float = 0.0
    hold_on_load: bool = False
    lingers_at: int | None = None
    """At that step it only serves joiners, until the next order."""
    poison: int | None = None
    pause: float = 0.001
    """Seconds a microbatch, which keeps a run that waits for its test from getting very long."""


def make_model(job):
    torch.manual_seed(0)
    layers = nn.Linear(6, job.width), nn.Linear(job.width, job.width), nn.Linear(job.width, 2)
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Dropout(job.dropout), layers[2])
    return model.to(job.dtype)


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # The rate is different at each step, and follows from the one before.
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def fragments(model, count):
    layers = [list(layer.parameters()) for layer in model[::2]]
    return layers if count == 3 else [list(model.parameters())]


def tokens_in(number):
    """Unequal, so that a wrong weighting shows."""
    return 4 + 2 * (number % 3)


def loss_of(model, job, number, rank=0, ranks=1):
    generator = torch.Generator().manual_seed(number)
    inputs = torch.randn(tokens_in(number), 6, generator=generator).to(job.dtype)[rank::ranks]
    loss = (model(inputs) - inputs[:, :2].sin()).square().mean()
    return loss * math.nan if number == job.poison else loss


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def digest(tensors):
    data = (whole(tensor).reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()


class Learner:
    """Takes orders from `pipe` before each microbatch, and sends events back."""

    def __init__(self, job, pipe, lighthouse, replica, incarnation, rank):
        self.job, self.pipe, self.rank = job, pipe, rank
        self.computed = []
        self.spoil = self.holds_in_company = False
        self.model = make_model(job)
        if job.ranks > 1:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (job.ranks,))
            for module in (*self.model[::2], self.model):
                fully_shard(module, mesh=mesh)
        self.parameters = list(self.model.parameters())
        self.optimizer, self.schedule = make_optimizer(self.model)
        self.member = member = Member(
            lighthouse,
            replica=replica,
            incarnation=incarnation,
            rank=rank,
            ranks=job.ranks,
            on_heal=lambda report: self.tell("healed", report=report),
            # Or a slow machine would choose how a joiner heals.
            **{"boundary_heals": False} | job.member,
        )
        ddp = job.sync == "ddp"
        member.register("optimizer", self.load_optimizer, self.optimizer.state_dict, shared=ddp)
        member.register("schedule", self.schedule.load_state_dict, self.schedule.state_dict)
        options = dict(job.options)
        if ddp:
            member.register_tensors(dict(self.model.named_parameters()), shared=True)
            self.sync = DataParallel(member, self.parameters, self.apply, **options)
        elif job.sync == "localsgd":
            self.sync = LocalSGD(member, self.parameters, **options)
        else:
            parts = fragments(self.model, options.pop("fragments", 1))
            self.sync = DiLoCo(member, parts, **options)

    def tell(self, event, **fields):
        self.pipe.send({"event": event, **fields})

    def load_optimizer(self, state):
        self.tell("loaded")
        self.optimizer.load_state_dict(state)
        if self.job.hold_on_load:
            self.job = replace(self.job, hold_on_load=False)
            self.hold()

    def apply(self, step):
        assert step == self.schedule.last_epoch, "a step was skipped or taken twice"
        nn.utils.clip_grad_norm_(self.parameters, 0.5)
        self.optimizer.step()
        self.schedule.step()

    def forward(self, number):
        while self.pipe.poll():
            name, *arguments = self.pipe.recv()
            getattr(self, name)(*arguments)
        if self.holds_in_company and len(self.member.begin().replicas) > 1:
            self.holds_in_company = False
            self.pipe.recv()
        time.sleep(self.job.pause)
        self.computed.append(number)
        loss = loss_of(self.model, self.job, number, self.rank, self.job.ranks)
        if self.spoil:
            self.spoil = False
            loss = loss * math.nan
        return loss, tokens_in(number)

    def run(self):
        self.member.join(lambda: self.tell("founded"))
        self.tell("joined")
        if self.job.sync == "ddp":
            while self.sync.step(self.forward):
                pass
        else:
            self.run_rounds()
        moments = [t for p in self.parameters for t in self.optimizer.state[p].values()]
        outer = getattr(self.sync, "outer_momentum", {})
        self.tell(
            "finished",
            step=self.member.optimizer_steps,
            weights=[whole(p).double().numpy() for p in self.parameters],
            digest=digest(self.parameters),
            moments=digest(moments),
            outer=digest(outer.values()),
            rate=self.schedule.get_last_lr()[0],
            computed=self.computed,
            bytes_sent=self.member.group.bytes_sent,
        )

    def run_rounds(self):
        while inner := self.sync.begin():
            if self.job.options.get("late_joins"):
                self.linger(inner.step)
                for _ in range(inner.step - self.schedule.last_epoch):
                    self.schedule.step()
            loss, tokens = self.forward(inner.batch)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.schedule.step()
            self.sync.end(tokens=tokens, loss=loss.item())

    def linger(self, step):
        if step == self.job.lingers_at:
            self.tell("held")
            wait_until(lambda: self.member.begin() and self.pipe.poll(), "the next order")
            self.pipe.recv()

    # Orders.

    def nan(self):
        self.spoil = True

    def flip_bit(self):
        self.parameters[0].detach().view(torch.uint8)[0, 1] ^= 1

    def hang(self):
        self.tell("hung")
        while True:
            ctypes.PyDLL(None).pause()

    def break_comms(self):
        self.member.group.close()

    def signal_in(self, method, number):
        """Sends itself a signal as it next enters that method of its member: at "wait" its part of
        an all-reduce is under way, and at "vote" it has the result."""
        original = getattr(self.member, method)

        def signalled(*arguments, **keywords):
            if vars(self.member).pop(method, None):
                os.kill(os.getpid(), number)
                self.tell("woke", confirmed=self.member.confirm())
            return original(*arguments, **keywords)

        setattr(self.member, method, signalled)

    def hold(self):
        """Stays where it is until the next order."""
        self.tell("held")
        with self.member.busy():
            self.pipe.recv()

    def hold_in_company(self):
        """Stays in the forward pass of its first step with another replica, until an order."""
        self.holds_in_company = True
        self.tell("will hold")

    def hold_until_asked(self):
        """Stays where it is until a joiner has asked it for the state after this step."""
        self.tell("held")
        key = Parcel.LOCAL.key(self.member.step + 1)
        with self.member.busy():
            wait_until(lambda: self.member._donor._outlet.wanted(key), "a joiner's request")

    def lift_log_bound(self):
        donor = self.member._donor
        self.log_bound, donor._log_bytes = donor._log_bytes, math.inf
        self.tell("lifted")

    def restore_log_bound(self):
        self.member._donor._log_bytes = self.log_bound

    def count_resources(self):
        self.tell("resources", **resources())


def descriptors(pid="self"):
    links = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(fd))
    return links


def resources():
    links = descriptors()
    return {
        "descriptors": len(links),
        "threads": len(os.listdir("/proc/self/task")),
        "segments": Path("/proc/self/maps").read_text().count("memfd:"),
        "regions": sum("danaus-region" in link for link in links),
        "rss": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
    }


def with_key(key_file, function, *arguments):
    os.environ["DANAUS_KEY_FILE"] = key_file
    function(*arguments)


def main(pipe, job, lighthouse, replica, incarnation, rank, store):
    torch.set_num_threads(1)
    faulthandler.enable()
    if job.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", init_method=f"file://{store}", rank=rank, world_size=job.ranks
        )
    learner = Learner(job, pipe, lighthouse, replica, incarnation, rank)
    try:
        learner.run()
    except Exception as error:
        learner.tell("failed", error=error, step=learner.member.optimizer_steps)
        raise
    # It is a donor until the test ends.
    with contextlib.suppress(EOFError):
        while True:
            pipe.recv()


def serve_lighthouse(pipe, bind, options):
    from danaus._quorum import Lighthouse

    lighthouse = Lighthouse(bind, **options)
    pipe.send(lighthouse.address)
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(lighthouse, method)(*arguments))
