"""Real trainers and a real Lighthouse, with no orchestrator, forked from one warm process."""

import contextlib
import multiprocessing
import os
import socket
import traceback
from dataclasses import dataclass, field

from danaus._quorum import Lighthouse
from danaus.replicas import Seat
from danaus.train import template
from danaus.train.preparation import prepared
from waiting import PATIENCE

SMALL = {"batch_size": 2, "seq_len": 16}
TEXT = "".join(f"{number} and {number % 7} make {number + number % 7}.\n" for number in range(400))

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(list(template.PRELOAD))


@dataclass
class Outcome:
    settings: object
    results: dict = field(default_factory=dict)
    """By replica."""
    export: object = None
    errors: list = field(default_factory=list)
    events: list = field(default_factory=list)

    def of(self, kind):
        return [event for event in self.events if event["event"] == kind]


def train(out, *, rig=None, stop_at=None, may_fail=False, **flags):
    """Runs to the end, or to `stop_at`; replica 0 then saves and exports.

    `rig(seat)` runs first in each trainer's process.
    """
    if not flags.get("resume"):
        text = out.with_name("text.txt")
        text.write_text(TEXT)
        flags = SMALL | {"data": (str(text),)} | flags
    with prepared(out, **flags) as settings, contextlib.ExitStack() as stack:
        key = out.with_name("key")
        lighthouse = Lighthouse(
            replicas=settings.replicas,
            total_steps=stop_at or settings.steps,
            join_timeout=None,
            heartbeat_timeout=None,
            hang_timeout=PATIENCE,
            key_file=str(key),
        )
        stack.callback(lighthouse.close)
        environment = template.environment(settings) | {
            "DANAUS_KEY_FILE": str(key),
            "OMP_NUM_THREADS": "1",
        }
        pipes = []
        for replica in range(settings.replicas):
            store = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for rank in range(settings.procs):
                seat = {
                    "replica": replica,
                    "replicas": settings.replicas,
                    "incarnation": 1,
                    "rank": rank,
                    "ranks": settings.procs,
                    "lighthouse": lighthouse.address,
                    "store_port": store.getsockname()[1],
                }
                arguments = (settings, seat, store, environment, rig)
                pipes.append((replica, rank, _start(stack, _trainer, *arguments)))
        outcome = Outcome(settings)
        for replica, rank, pipe in pipes:
            assert pipe.poll(PATIENCE), f"rank {rank} of replica {replica} did not finish"
            result, export, error, events = pipe.recv()
            assert may_fail or not error, error
            outcome.events += events
            outcome.errors += [error] if error else []
            outcome.export = outcome.export or export
            assert outcome.results.setdefault(replica, result) == result
        outcome.events += lighthouse.events(timeout=0)
        return outcome


def _start(stack, function, *arguments):
    ours, theirs = _context.Pipe()
    process = _context.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    stack.enter_context(ours)
    stack.callback(process.join)
    stack.callback(process.kill)
    return ours


def _trainer(pipe, settings, seat, store, environment, rig):
    import danaus.train.export
    from danaus.train.trainer import Trainer

    danaus.train.export._SAMPLE_TOKENS = danaus.train.export._SAMPLE_BYTES = 32
    os.environ.update(environment)
    seat = Seat(**seat, store_fd=store.detach() if seat["rank"] == 0 else None)
    result, export, error, events = None, None, None, []
    try:
        if rig:
            rig(seat)
        trainer = Trainer(settings, seat, events.append)
        try:
            result = trainer.run()
        finally:
            if seat.replica == 0:
                trainer.save()
        if seat.replica == 0:
            export = trainer.export()
    except Exception:
        error = traceback.format_exc()
    pipe.send((result, export, error, events))
    pipe.poll(PATIENCE)
