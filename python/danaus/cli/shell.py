"""`danaus shell`, for those who know Monarch's."""

from danaus.errors import UsageError

CONTEXT_SETTINGS = {"ignore_unknown_options": True, "allow_extra_args": True}


def command() -> int:
    """Not offered: use `danaus exec`."""
    raise UsageError("shell is not offered: use `danaus exec`, `srun --pty` or `kubectl exec`")
