"""Runs the benchmarks that are named, or all of them, and prints their rows as a table."""

import importlib
import sys

from report import show

BENCHMARKS = (
    "allreduce",
    "allreduce_tcp",
    "actors",
    "remote_calls",
    "speed",
    "recovery",
    "heal",
    "rdma",
    "goodput",
    "modes",
    "lighthouse",
    "publish",
    "dashboard",
    "corpus",
    "gpu",
    "tensors",
)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"no benchmark {', '.join(sorted(unknown))}; there are {', '.join(BENCHMARKS)}")
    for name in names or BENCHMARKS:
        print(f"\n## {name}\n\n| Measure | Figures | Target | |\n|---|---|---|---|", flush=True)
        show(importlib.import_module(name).rows())


if __name__ == "__main__":
    main(sys.argv[1:])
