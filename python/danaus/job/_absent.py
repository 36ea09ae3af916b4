"""The names in Monarch's `job` for what Danaus does not offer."""

from dataclasses import dataclass
from typing import NoReturn

from danaus.actor import Actor


@dataclass
class TelemetryConfig:
    """Has no effect."""

    retention_secs: int = 3600
    include_dashboard: bool = False
    dashboard_port: int = 8265
    snapshot_interval_secs: float = 30.0


@dataclass
class MeshAdminConfig:
    """Has no effect."""

    admin_addr: str | None = None


def no_mounts(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"Danaus does not offer {name}: use a file system that the hosts share, or their image"
    )


def shell(*arguments: object, **options: object) -> NoReturn:
    raise NotImplementedError(
        "Danaus does not offer shell: use exec_command, `srun --pty` or `kubectl exec`"
    )


class PortForwarder(Actor):
    def __init__(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError(
            "Danaus does not offer PortForwarder: use `ssh -L` or `kubectl port-forward`"
        )
