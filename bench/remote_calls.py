"""Calls over TCP: against Monarch, and to many hosts.

Monarch runs only in a namespace that has nothing but loopback, so both sides are compared on
loopback. Danaus authenticates and encrypts there, and Monarch does neither.

Usage: remote_calls.py [trips|scale]
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from actors import BENCH, ROOT, Results, duration
from actors_measures import IN_FLIGHT
from report import Row, show

sys.path.append(str(ROOT / "tests/clusters"))

from network import Host, Network, why_unavailable

PROGRAM = BENCH / "remote_program.py"
DANAUS = [sys.executable, "-m", "danaus", "run", "--compat", PROGRAM]
SCALE = [sys.executable, BENCH / "remote_scale.py"]
# Each run has namespaces of its own, in which these ports are free.
PORT = 7000
LOOPBACK = f"tcp://127.0.0.1:{PORT}"
TURNS = 3
HOSTS = (8, 32, 128)
NAMESPACES = 8


def results_of(done: "subprocess.CompletedProcess[str]") -> Results:
    for line in done.stdout.splitlines():
        if line.startswith("RESULTS "):
            return json.loads(line.removeprefix("RESULTS "))
    last = done.stderr.strip().rpartition("\n")[2]
    raise RuntimeError(f"it ended with status {done.returncode}: {last}")


def run_monarch(env: dict[str, str]) -> Results:
    command = [ROOT / "scripts/peer-env", "monarch", "timeout", "120", "python", PROGRAM]
    command += ["both", LOOPBACK]
    return results_of(subprocess.run(command, env=env, capture_output=True, text=True, check=False))


def run_danaus(client: Host, worker: Host, env: dict[str, str]) -> Results:
    address = LOOPBACK if client is worker else f"tcp://{worker.address}:{PORT}"
    serving = worker.start([*DANAUS, "worker", address, "--keyed"], env=env)
    results = results_of(client.run([*DANAUS, "client", address, "--keyed"], env=env))
    serving.wait()
    return results


def trips(env: dict[str, str]) -> Iterator[Row]:
    samples: dict[str, list[Results]] = {"loopback": [], "across": [], "monarch": []}
    with Network(2) as network:
        near, far = network.hosts
        for _ in range(TURNS):
            samples["loopback"].append(run_danaus(near, near, env))
            samples["across"].append(run_danaus(near, far, env))
            samples["monarch"].append(run_monarch(env))
    measures = {
        "sync": ("Round trip of a call over TCP", duration),
        "in flight": ("Calls a second, 1,000 in flight", lambda time: f"{IN_FLIGHT / time:,.0f}"),
        "array": ("A 64 MiB array as an argument", duration),
    }
    for key, (title, write) in measures.items():
        ours, across, theirs = (statistics.median(r[key] for r in of) for of in samples.values())
        figures = (
            f"on loopback, Danaus {write(ours)} and Monarch {write(theirs)} "
            f"({theirs / ours:.1f}x); Danaus across namespaces {write(across)}"
        )
        if key == "sync":
            yield Row(title, figures, "3x Monarch", theirs / max(ours, across) >= 3)
        else:
            yield Row(title, figures)


def scale(env: dict[str, str]) -> Iterator[Row]:
    least, most = HOSTS[0], HOSTS[-1]
    with Network(1 + NAMESPACES) as network:
        controller, *machines = network.hosts
        addresses = [
            f"tcp://{machines[index % NAMESPACES].address}:{PORT + index}" for index in range(most)
        ]
        for index, machine in enumerate(machines):
            machine.start([*SCALE, "workers", *addresses[index::NAMESPACES]], env=env)
        results = results_of(controller.run([*SCALE, "controller", *addresses], env=env))
    growth = results[f"messages {most}"] / results[f"messages {least}"]
    allowed = math.log(most) / math.log(least)
    yield Row(
        "Messages that the controller sends and receives for one call, without heartbeats",
        "; ".join(f"{count} hosts {results[f'messages {count}']:.1f}" for count in HOSTS),
        f"at most {allowed:.2f} times as many for {most} as for {least}",
        growth <= allowed,
    )
    yield Row(
        "The time of that call, with all hosts on one machine's cores",
        "; ".join(f"{count} hosts {duration(results[f'seconds {count}'])}" for count in HOSTS),
    )


def rows(parts: tuple[str, ...] = ("trips", "scale")) -> Iterator[Row]:
    if reason := why_unavailable():
        yield Row("Calls over TCP were not measured", reason)
        return
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"OMP_NUM_THREADS": "1", "DANAUS_KEY_FILE": str(Path(folder, "key"))}
        # So many interpreters take long to start on a few cores.
        for limit in ("HOST_SPAWN_READY", "MESSAGE_DELIVERY", "MESH_ATTACH_CONFIG"):
            env[f"DANAUS_{limit}_TIMEOUT"] = "200s"
        for part in parts:
            yield from {"trips": trips, "scale": scale}[part](env)


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= {"trips", "scale"}:
        sys.exit(__doc__)
    show(rows(tuple(sys.argv[1:])) if sys.argv[1:] else rows())
