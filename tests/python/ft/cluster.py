"""A Lighthouse and replicas of `learner`, each in real processes."""

import contextlib
import multiprocessing
import os
import signal
import socket
from pathlib import Path

import numpy as np
import torch

from ft import learner
from waiting import PATIENCE, wait_until

# Forking a server that has the imports done saves seconds for each process.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "danaus.ft.deferred", "danaus.ft.rounds"]
)


class Child:
    def __init__(self, target, *arguments):
        self.pipe, theirs = _processes.Pipe()
        call = os.environ["DANAUS_KEY_FILE"], target, theirs, *arguments
        self.process = _processes.Process(target=learner.with_key, args=call, daemon=True)
        self.process.start()
        theirs.close()

    def kill(self):
        self.process.kill()
        self.process.join()


class Rank(Child):
    def __init__(self, job, *seat):
        super().__init__(learner.main, job, *seat)
        self._events = []

    def order(self, *order):
        self.pipe.send(order)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def resources(self):
        count = len(self.events("resources"))
        self.order("count_resources")
        return self.wait_for("resources", count + 1)

    def freeze_in(self, method):
        self.order("signal_in", method, signal.SIGSTOP)
        stat = Path(f"/proc/{self.process.pid}/stat")
        wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T", "the freeze")

    def events(self, kind):
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                self._events.append(self.pipe.recv())
        return [event for event in self._events if event["event"] == kind]

    def wait_for(self, kind, count=1):
        def arrived():
            alive = self.process.is_alive()
            found = self.events(kind)[count - 1 :]
            assert found or alive, f"it ended with {self.process.exitcode}: {self.events('failed')}"
            return found

        return wait_until(arrived, kind)[0]


class Cluster:
    def __init__(self, folder, job, replicas, **options):
        self.job, self._folder = job, folder
        self._options = {
            "state_file": str(folder / "lighthouse"),
            "replicas": replicas,
            "join_timeout": None,
            "heartbeat_timeout": 10 * PATIENCE,
            "hang_timeout": 10 * PATIENCE,
            **options,
        }
        self._children, self._events, self._incarnations = [], [], {}
        self.replicas = {}
        # A bound socket keeps the port from other programs between two Lighthouses.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._reservation.getsockname())
        self._start_lighthouse()
        for replica in range(replicas):
            self.start(replica)

    def __getitem__(self, replica):
        return self.replicas[replica][0]

    def start(self, replica, job=None):
        job = job or self.job
        # Far apart, since a replica that rejoins by itself takes the next number.
        incarnation = self._incarnations[replica] = self._incarnations.get(replica, 0) + 1000
        store = self._folder / f"store-{replica}-{incarnation}"
        self.replicas[replica] = [
            Rank(job, self.address, replica, incarnation, rank, store) for rank in range(job.ranks)
        ]
        self._children += self.replicas[replica]
        return self[replica]

    def kill(self, replica):
        for rank in self.replicas.pop(replica):
            rank.kill()

    def restart(self, replica, job=None):
        self.kill(replica)
        return self.start(replica, job)

    def evict(self, replica, rejoins=0):
        """As a supervisor does when it has given up on a silent replica."""
        self.ask("confirm_dead", replica, self._incarnations[replica] + rejoins)

    def replace_lighthouse(self, **options):
        self._options |= options
        self._lighthouse.kill()
        self._start_lighthouse()

    def ask(self, *call):
        self._lighthouse.pipe.send(call)
        return self._lighthouse.pipe.recv()

    def events(self, kind):
        self._events += self.ask("events", len(self._events), 0)
        return [event for event in self._events if event["event"] == kind]

    def evictions(self):
        return [(event["replica"], event["reason"]) for event in self.events("evicted")]

    def commit_by(self, *replicas):
        """Waits for a commit, later than any so far, to which just those replicas contribute."""
        step = self.ask("status")["step"]

        def found():
            for replica in self.replicas.keys() & replicas:
                assert not self[replica].events("failed"), self[replica].events("failed")
            later = (event for event in self.events("commit") if event["step"] > step)
            return next((event for event in later if event["replicas"] == list(replicas)), None)

        try:
            return wait_until(found, f"a commit by {replicas}")
        except AssertionError as error:
            ends = {n: [rank.process.exitcode for rank in r] for n, r in self.replicas.items()}
            error.add_note(f"exit codes: {ends}; the Lighthouse: {self.ask('status')}")
            raise

    def results(self):
        return {replica: self[replica].wait_for("finished") for replica in self.replicas}

    def finish(self):
        """Ends the run, and checks what must hold of every run."""
        self.ask("request_stop")
        results = self.results()
        same = ["step", "digest", "outer", "rate"] + ["moments"] * (self.job.sync == "ddp")
        for name in same:
            assert len({result[name] for result in results.values()}) == 1, name
        step = next(iter(results.values()))["step"]
        wait_until(lambda: self.events("commit")[-1]["step"] == step, "the last commit's event")
        committed = [number for event in self.events("commit") for number in event["batches"]]
        assert len(committed) == len(set(committed))
        return results

    def finish_like_plain_pytorch(self):
        results = self.finish()
        model = learner.make_model(self.job)
        optimizer, schedule = learner.make_optimizer(model)
        for commit in self.events("commit"):
            optimizer.zero_grad()
            assert commit["tokens"] == sum(map(learner.tokens_in, commit["batches"]))
            for number in commit["batches"]:
                share = learner.tokens_in(number) / commit["tokens"]
                (learner.loss_of(model, self.job, number) * share).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
        weights = next(iter(results.values()))["weights"]
        for got, expected in zip(weights, model.parameters(), strict=True):
            np.testing.assert_allclose(got, expected.detach(), rtol=0, atol=1e-6)
        return results

    def close(self):
        for child in self._children:
            child.kill()
            child.pipe.close()
        self._reservation.close()

    def _start_lighthouse(self):
        self._lighthouse = Child(learner.serve_lighthouse, self.address, self._options)
        self._children.append(self._lighthouse)
        self._lighthouse.pipe.recv()
