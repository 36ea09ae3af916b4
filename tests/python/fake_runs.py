"""Run directories written by a test, for what only reads them."""

import json
import random


def line(t, event, **fields):
    return json.dumps({"t": t, "event": event, **fields}) + "\n"


def commit(t, step, replicas, loss=1.0):
    batches = [step * 64 + replica for replica in replicas]
    tokens = 100 * len(replicas)
    fields = {"step": step, "quorum_id": 1, "replicas": list(replicas), "batches": batches}
    return line(t, "commit", **fields, tokens=tokens, loss=loss)


def trainer(t, event, replica, incarnation, **fields):
    about = {"role": "trainer", "pid": 100 + replica, "host": f"node{replica}", "rank": 0}
    return line(t, event, **about | {"replica": replica, "incarnation": incarnation} | fields)


def heal(t, replica, seconds):
    fields = {"donors": [0], "step": 1, "bytes": 10**7, "seconds": seconds, "transport": "tcp"}
    return line(t, "heal", replica=replica, **fields)


def beginning(t, replicas):
    yield line(t, "proc_started", role="controller", pid=10, host="head")
    for replica in range(replicas):
        yield line(t, "proc_started", role="supervisor", pid=20, host="head", replica=replica)
        yield trainer(t, "proc_started", replica, 1)


def eventful(replicas, steps, fault_every):
    """A step takes a second, and a failed replica misses four."""
    chance, lives, away = random.Random(0), [1] * replicas, None
    yield from beginning(1000.0, replicas)
    for step in range(1, steps + 1):
        t, phase = 1002.0 + step, step % fault_every
        if phase == 0:
            away = chance.randrange(replicas)
            yield trainer(t - 0.5, "proc_failed", away, lives[away], cause="was killed by SIGKILL")
            lives[away] += 1
            yield trainer(t - 0.2, "proc_started", away, lives[away])
        elif phase == 4 and away is not None:
            yield heal(t - 0.9, away, 2.0)
            away = None
        present = [replica for replica in range(replicas) if replica != away]
        yield commit(t, step, present, loss=1.5 + 40 / (step + 10) + chance.random() / 10)
    for replica in range(replicas):
        waited = 1.0 if replica == 2 else 3.0
        yield line(t, "pace", replica=replica, commits=10, seconds=10.0, waited=waited)


def write_run(out, lines):
    out.mkdir(parents=True)
    with (out / "events.jsonl").open("w") as file:
        file.writelines(lines)
    return out
