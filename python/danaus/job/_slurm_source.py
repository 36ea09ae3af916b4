"""Replaceable hosts from Slurm.

Each host is a job of its own, because a job ends with the node that runs its script, and cannot
grow. Inside an allocation, each is a step of that.
"""

from __future__ import annotations

import itertools
import shutil
import sys
import threading
from contextlib import suppress
from typing import Any

from danaus.job import _slurm_commands as slurm
from danaus.job._key import environment_without_key
from danaus.job._slurm_crew import Crew, Post
from danaus.job._source import Options, Source, Wish
from danaus.job._waiting import JobError, Patience, Pending, settles

_END_SECONDS = 5
# Options of sbatch that the hosts' layout, or finding them again, rests on.
_OURS = ("array", "job-name", "nodes", "ntasks", "output", "error", "wait", "wrap", "clusters")


class SlurmSource(Source):
    def __init__(self, wish: Wish, options: Options) -> None:
        self._wish = wish
        python = options.text("python") or sys.executable
        self._post = Post(wish.shared / f".{wish.name}", python, 0)
        self._logs = wish.shared / "logs"
        self._is_exclusive = options.switch("exclusive", True)
        self._partition = options.rest.get("partition")
        self._excluded = options.text("exclude")
        for name in options.rest.keys() & _OURS:
            raise ValueError(f"the option {name} is for Danaus to set")
        self._options: list[slurm.Option] = [
            ("--job-name", wish.name),
            *([("--exclusive", None)] if self._is_exclusive else []),
            *([("--gpus-per-node", wish.gpus)] if wish.gpus else []),
            *((f"--{name}", value or None) for name, value in options.rest.items()),
        ]
        self._inside = slurm.enclosing()
        if not self._inside:
            for option in [*self._options, ("--output", slurm.file_pattern(str(self._logs)))]:
                slurm.directive(*option)
            if not shutil.which("sbatch"):
                raise JobError("sbatch is not on the PATH: is this a Slurm cluster?")
        self._prepare()

    def _prepare(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._crews: dict[str, Crew] = {}
        self._serving: list[Crew] = []
        # The latest is last.
        self._given_up: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_wish", "_post", "_inside")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def _avoided(self) -> list[str]:
        """The nodes that were given up, but for the oldest where there would be too few others."""
        if not self._given_up:
            return []
        usable = {node for node, up in slurm.node_states(self._partition).items() if up}
        usable -= set(slurm.node_names(self._excluded or ""))
        needed = self._wish.hosts if self._is_exclusive else 1
        suspects = [node for node in reversed(self._given_up) if node in usable]
        return suspects[: max(0, len(usable) - needed)]

    def _free_node(self) -> str:
        """One that is still in the enclosing job, and was given up long ago or never."""
        if not (inside := slurm.enclosing()):
            raise JobError("the enclosing Slurm job has ended")
        busy = {node for crew in self._crews.values() for node in crew.nodes}
        order = [node for node in inside.nodes if node not in self._given_up] + self._given_up
        for node in order:
            if node in inside.nodes and node not in busy:
                return node
        raise JobError(f"Slurm job {inside.job} has no node left")

    def _hire(self, node: str | None = None) -> Crew:
        with self._lock:
            crew = Crew(self._post, f"{self._wish.name}-{next(self._numbers)}-host", 1, self._logs)
            if self._inside:
                crew.join(self._inside.job, [node or self._free_node()])
            else:
                excluded = ",".join(filter(None, [self._excluded, *self._avoided()]))
                exclusion = [("--exclude", excluded)] if excluded else []
                crew.submit([*self._options, *exclusion], environment_without_key())
            self._crews[crew.name] = crew
            return crew

    def _dismiss(self, crew: Crew) -> None:
        with self._lock:
            if crew.name in self._crews:
                crew.cancel()
                del self._crews[crew.name]
                earlier = [node for node in self._given_up if node not in crew.nodes]
                self._given_up = [*earlier, *crew.nodes]

    def _await(self, crews: list[Crew], patience: Patience) -> list[str]:
        addresses: list[str] = []

        def look() -> list[str] | Pending:
            for crew in crews[len(addresses) :]:
                if isinstance(found := crew.look(), Pending):
                    return found
                addresses.append(found[0])
            return addresses

        return patience.until(look)

    def _check_size(self) -> None:
        """Jobs of one node each would wait for ever, where one large job would be refused."""
        wanted = self._wish.hosts
        if self._inside and wanted > len(self._inside.nodes):
            raise JobError(
                f"{wanted} hosts are needed, and the enclosing Slurm job {self._inside.job} has "
                f"{len(self._inside.nodes)}: unset SLURM_JOB_ID to ask for new ones"
            )
        if self._inside or not self._is_exclusive:
            return
        # With no nodes at all, sbatch's own refusal says more.
        if 0 < (known := len(slurm.node_states(self._partition))) < wanted:
            where = f"partition {self._partition}" if self._partition else "cluster"
            raise JobError(f"{wanted} hosts are needed, and Slurm's {where} has {known} nodes")

    def start(self, patience: Patience) -> list[str]:
        self._check_size()
        self._post.open(self._wish.key)
        self._logs.mkdir(exist_ok=True)
        nodes = self._inside.nodes if self._inside else [None] * self._wish.hosts
        self._serving = [self._hire(node) for node in nodes[: self._wish.hosts]]
        return self._await(self._serving, patience)

    def replace(self, place: int, patience: Patience) -> str:
        self._dismiss(self._serving[place])
        crew = self._serving[place] = self._hire()
        try:
            return self._await([crew], patience)[0]
        except JobError:
            with suppress(JobError):  # `release` tries again.
                self._dismiss(crew)
            raise

    def _left(self) -> list[str]:
        if self._inside:
            return slurm.steps(self._inside.job, self._wish.name)
        return slurm.own_jobs(self._wish.name)

    def release(self) -> None:
        if not (self._crews or self._post.folder.exists()):
            return
        self._post.close()
        for crew in self._crews.values():
            if crew.srun:
                crew.srun.kill()
        slurm.cancel(*self._left())
        settles(lambda: not self._left(), _END_SECONDS)
