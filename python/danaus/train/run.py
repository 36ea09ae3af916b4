"""A training run, from its settings to its exit status."""

import shlex
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path

from danaus.replicas import controller
from danaus.replicas.job import FaultPlan, Job
from danaus.replicas.views import say
from danaus.train import checkpoints, memory, template
from danaus.train.results import Export
from danaus.train.settings import Settings
from danaus.train.work import Training


def run(settings: Settings, tensorboard: bool = False) -> int:
    outcome = controller.run(replace(_job(settings), tensorboard=tensorboard))
    export: Export | None = outcome.closing.get("export")
    controller.say_totals(outcome.totals, well=not outcome.errors)
    if export:
        say(f"Loss on held-out data: {export.eval_loss:.4f}")
        say(f"Model: {settings.model_path}")
        say(f"\nA sample:\n{textwrap.indent(export.sample, '    ')}")
    elif outcome.signal:
        _say_how_to_go_on(settings.out)
    return controller.conclude(
        settings.out,
        outcome,
        whole=export is not None,
        eval_loss=export.eval_loss if export else None,
        weights_sha256={str(r): result.digest for r, result in outcome.results.items() if result},
    )


def _say_how_to_go_on(out: Path) -> None:
    checkpoint = checkpoints.newest(out)
    what = f"To go on from step {checkpoint.step}" if checkpoint else "Nothing is saved. To retry"
    say(f"{what}: danaus train --resume --out {shlex.quote(str(out))}")


def _job(settings: Settings) -> Job:
    shape = f"{settings.replicas} x {settings.ranks} procs"
    return Job(
        title=f"Training {settings.model} on {shape} with {settings.sync}, in {settings.out}",
        out=settings.out,
        replicas=settings.replicas,
        procs=settings.procs,
        work=partial(Training, settings),
        steps=settings.steps,
        has_checkpoint=partial(_has_checkpoint, settings.out),
        closing={"done": ("save", "export"), "stopped": ("save",), "poisoned": ("save",)},
        preload=(*template.PRELOAD, Training.__module__),
        env=template.environment(settings),
        join_timeout=settings.join_timeout,
        hang_timeout=settings.hang_timeout,
        faults=FaultPlan(settings.fault, settings.fault_every, settings.max_faults, settings.seed),
        where=settings,
        check_host=None if settings.is_one_machine else partial(memory.check_fit, settings),
    )


def _has_checkpoint(out: Path) -> bool:
    return checkpoints.newest(out) is not None
