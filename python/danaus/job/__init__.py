"""Hosts from Slurm, Kubernetes, SkyPilot or this machine. `KubernetesJob` is in `.kubernetes`."""

from danaus.actor import hosts_from_config
from danaus.job._absent import MeshAdminConfig, PortForwarder, TelemetryConfig, shell
from danaus.job._allocation import Allocation, allocate
from danaus.job._contexts import load_current_job, set_current_job
from danaus.job._exec import exec_command
from danaus.job._local import LocalJob
from danaus.job._process import ProcessJob
from danaus.job._skypilot import SkyPilotJob
from danaus.job._slurm import SlurmJob
from danaus.job._trait import DEFAULT_JOB_PATH, JobState, JobTrait, job_load, job_loads
from danaus.job._waiting import JobError

__all__ = [
    "DEFAULT_JOB_PATH",
    "Allocation",
    "JobError",
    "JobState",
    "JobTrait",
    "LocalJob",
    "MeshAdminConfig",
    "PortForwarder",
    "ProcessJob",
    "SkyPilotJob",
    "SlurmJob",
    "TelemetryConfig",
    "allocate",
    "exec_command",
    "hosts_from_config",
    "job_load",
    "job_loads",
    "load_current_job",
    "set_current_job",
    "shell",
]
