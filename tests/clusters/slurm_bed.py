"""A real Slurm on the test network: a head, and nodes from h1 on with two pretended GPUs each."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from beds import TOOLS, need
from danaus._ps.procfs import command_line
from network import Network, Unavailable, why_unavailable
from running import die_with_parent
from scenes import Stage
from waiting import wait_until

# Slurm is slow to take a node for dead, as on a real cluster, and so never wrong on a busy machine.
_CONFIGURATION = """
ClusterName=danaus
SlurmctldHost=h0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
SlurmdTimeout=3600
MessageTimeout=60
KillWait=120
ReturnToService=2
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
PropagateResourceLimits=NONE
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
GresTypes=gpu
NodeName=h[1-{nodes}] CPUs=4 RealMemory=1024 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
PartitionName=short Nodes=ALL MaxTime=5
"""


class SlurmBed(Stage):
    def __init__(self, size=5):
        need("slurmctld", "slurmd", "slurm-client", "munge")
        if reason := why_unavailable():
            raise Unavailable(reason)
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.network = stack.enter_context(Network(1 + size))
            self.head, *nodes = self.network.hosts
            self.nodes = {node.name: node for node in nodes}
            self._killed = set()
            self._configure()
            self._start_daemons()
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()

    def _on(self, host, words):
        clean = [f"--unset={name}" for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]
        settings = [f"SLURM_CONF={self._folder}/slurm.conf", f"PATH={TOOLS}"]
        return ["env", *clean, *settings, *host.command(words)]

    def command(self, words):
        return self._on(self.head, words)

    def _configure(self):
        folder = self._folder
        configuration = _CONFIGURATION.format(folder=folder, nodes=len(self.nodes))
        (folder / "slurm.conf").write_text(configuration)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for index in range(2):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        for name in ("state", *self.nodes):
            (folder / name).mkdir()
        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")

    def _daemon(self, host, *words):
        with (self._folder / f"{words[0]}-{host.name}.log").open("ab") as log:
            host.start(
                self._on(host, words),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
                cwd=self._folder,
            )

    def _start_daemons(self):
        files = {"key-file": "key", "seed-file": "seed", "pid-file": "pid", "socket": "socket"}
        places = [f"--{flag}={self._folder}/munge.{kind}" for flag, kind in files.items()]
        self._daemon(self.head, "munged", "--foreground", "--force", *places)
        wait_until(lambda: self.attempt("munge", "-n", places[-1]).returncode == 0, "munge")
        self._daemon(self.head, "slurmctld", "-D", "-c")
        wait_until(lambda: ":6817" in " ".join(self.head.listening()), "slurmctld")
        for name in self.nodes:
            self._start_node(name)
        self.reset()

    def _start_node(self, name):
        self._daemon(self.nodes[name], "slurmd", "-D", "-c")

    def jobs(self):
        """The state of each job that is queued, running or ending."""
        return dict(line.split() for line in self.run("squeue", "-ho", "%i %T").splitlines())

    def live_jobs(self):
        """A job on a dead node goes on ending until the node is back."""
        return {job: state for job, state in self.jobs().items() if state != "COMPLETING"}

    def processes(self):
        """The command lines of what runs on the nodes, but for Slurm's daemons."""
        pids = [pid for node in self.nodes.values() for pid in node.pids()]
        return [line for line in map(command_line, pids) if line and not line.startswith("slurm")]

    def kill_node(self, name):
        """Its daemon and all its jobs' processes die at once, and nobody tells Slurm."""
        self.nodes[name].kill()
        self._killed.add(name)

    def reset(self):
        """Cancels all jobs and revives all nodes."""
        self.network.heal()
        while self._killed:
            # Slurm would otherwise wait for minutes for the end of the node's jobs.
            name = self._killed.pop()
            self.run("scontrol", "update", f"nodename={name}", "state=down", "reason=killed")
            self._start_node(name)
            self.attempt("scontrol", "update", f"nodename={name}", "state=resume")
        if jobs := self.jobs():
            self.attempt("scancel", "--signal=KILL", "--full", *jobs)
            self.attempt("scancel", *jobs)
        try:
            wait_until(lambda: self._node_states() == ["idle"] * len(self.nodes), "idle nodes")
        except AssertionError as error:
            error.add_note(f"The nodes are {self._node_states()}, and the jobs {self.jobs()}")
            raise

    def _node_states(self):
        return self.run("sinfo", "-hN", "-p", "main", "-o", "%T").split()
