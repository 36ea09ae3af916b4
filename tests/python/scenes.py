"""Runs commands, and a test module's functions, each as a program of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from danaus.actor import Actor, endpoint
from running import die_with_parent
from waiting import PATIENCE

# Text that a shell, sbatch or Kubernetes would act on. If one does, there is a file named pwned.
HOSTILE = "a b 'c' \"d\" $(touch pwned) `touch pwned` $(HOSTNAME) $$ ${HOME} ; # %j é"


def scene_command(scene, *arguments):
    file = Path(scene.__code__.co_filename)
    source = (
        f"import sys; sys.path[:0] = {[str(file.parent), str(Path(__file__).parent)]}; "
        f"import {file.stem} as module; module.{scene.__name__}(*sys.argv[1:])"
    )
    return [sys.executable, "-c", source, *map(str, arguments)]


class Stage:
    """This machine. A bed gives another `command`."""

    def command(self, words):
        """The command line that runs `words` here, as the same process."""
        return list(words)

    @contextmanager
    def start(self, *words, **options):
        defaults = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = self.command([os.fspath(word) for word in words])
        with subprocess.Popen(command, preexec_fn=die_with_parent, **defaults | options) as process:
            try:
                yield process
            finally:
                process.kill()

    def attempt(self, *words, input=None, **options):
        with self.start(*words, stderr=subprocess.PIPE, **options) as process:
            output = process.communicate(input, timeout=2 * PATIENCE)
        return subprocess.CompletedProcess(words, process.returncode, *output)

    def run(self, *words, **options):
        """Gives the output of a command that must succeed."""
        done = self.attempt(*words, **options)
        assert done.returncode == 0, f"{words[0]}: {done.stdout}{done.stderr}"
        return done.stdout

    def play(self, scene, *arguments):
        return self.run(*scene_command(scene, *arguments))

    def danaus(self, *words, **options):
        return self.attempt(sys.executable, "-m", "danaus", *words, **options)


class Witness(Actor):
    @endpoint
    def evaluate(self, expression):
        return eval(expression, {"os": os, "Path": Path})

    @endpoint
    def evaluate_on_job(self, job, mesh, expression):
        return on_each(getattr(job.state(), mesh), expression)


def on_each(hosts, expression):
    """Its value in a new proc on each host."""
    witnesses = hosts.spawn_procs().spawn("witness", Witness)
    return list(witnesses.evaluate.call(expression).get().values())
