import contextlib
import json
import socket
import subprocess
import sys

import pytest

from danaus._quorum import Lighthouse, Member
from waiting import PATIENCE


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    path = tmp_path / "key"
    monkeypatch.setenv("DANAUS_KEY_FILE", str(path))
    return path


@pytest.fixture
def address():
    """An address that stays ours while no Lighthouse listens on it."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


class Run:
    """A Lighthouse and its members, all in this process. No timeout fires unless a test sets it."""

    def __init__(self, stack, address):
        self._stack = stack
        self.address = address
        self.seen = []

    def serve(self, **options):
        patient = {"join_timeout": None, "heartbeat_timeout": None, "hang_timeout": 1e6}
        self.lighthouse = Lighthouse(self.address, **patient | options)
        self._stack.callback(self.lighthouse.close)
        return self.lighthouse

    def connect(self, replica, incarnation=1, **options):
        options.setdefault("connect_timeout", None)
        member = Member(self.address, replica=replica, incarnation=incarnation, **options)
        self._stack.callback(member.close)
        return member

    def found(self, replicas, lighthouse=None, **terms):
        """Returns the members of a first quorum."""
        self.serve(replicas=replicas, **lighthouse or {})
        members = [self.connect(replica) for replica in range(replicas)]
        for member in members:
            member.enter(**terms)
        self.plans(members)
        return members

    @staticmethod
    def plans(members, after_epoch=0):
        plans = []
        for member in members:
            plan = member.next_plan(PATIENCE)
            while plan.epoch <= after_epoch:
                plan = member.latest(PATIENCE, after=plan.serial)
            plans.append(plan)
        return plans

    def commit(self, members, **vote):
        """Votes yes until a step commits, and returns the plans that follow."""
        plans = self.plans(members)
        commits = plans[0].commits
        while plans[0].commits == commits:
            plans = self.plans(members, after_epoch=max(plan.epoch for plan in plans) - 1)
            for member, plan in zip(members, plans, strict=True):
                member.vote(plan, **vote)
            plans = self.plans(members)
        return plans

    def events(self, kind, timeout=0):
        self.seen += self.lighthouse.events(len(self.seen), timeout)
        return [event for event in self.seen if event["event"] == kind]

    def event(self, kind):
        """Waits for an event of this kind, and returns the latest."""
        while not self.events(kind):
            assert self.lighthouse.events(len(self.seen), PATIENCE), f"no {kind} event"
        return self.events(kind)[-1]


@pytest.fixture
def run(address):
    with contextlib.ExitStack() as stack:
        yield Run(stack, address)


@pytest.fixture
def spawn():
    """Starts Python with these arguments, and kills it after the test."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                **options,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def command(spawn):
    """Starts `danaus lighthouse`, and returns the process and its address."""

    def start(*flags):
        process = spawn("-m", "danaus", "lighthouse", *flags)
        return process, json.loads(process.stdout.readline())["address"]

    return start
