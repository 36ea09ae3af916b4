"""Actors and tools that several files of tests share. They travel to procs by value."""

import asyncio
import os
from pathlib import Path

import contract.subject  # noqa: F401  (a proc that imports this file needs the choice too)
from danaus.actor import Actor, current_rank, endpoint
from waiting import PATIENCE, wait_until


class Gate:
    """Holds up whoever waits, in any process, until it is opened."""

    def __init__(self, path):
        self.path = Path(path)

    def open(self):
        self.path.touch()

    def wait(self):
        wait_until(self.path.exists, f"{self.path.name} to open")

    async def wait_async(self):
        while not self.path.exists():
            await asyncio.sleep(0.01)


class Journal:
    """Lines that any process can append to, and that outlast it."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def write(self, line):
        with self.path.open("a") as file:
            file.write(f"{line}\n")

    def lines(self):
        return self.path.read_text().splitlines()

    def wait_for(self, line):
        wait_until(lambda: line in self.lines(), repr(line))


class Worker(Actor):
    """Runs the functions that it is sent."""

    def __init__(self):
        self.kept = []

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def keep(self, value):
        self.kept.append(value)

    @endpoint
    def recall(self):
        return self.kept

    @endpoint
    def rank(self):
        return current_rank().rank

    @endpoint
    def pid(self):
        return os.getpid()


def fail(error):
    raise error


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_for_exit(pids, patience=PATIENCE):
    wait_until(lambda: not any(map(is_running, pids)), f"{pids} to exit", patience)
