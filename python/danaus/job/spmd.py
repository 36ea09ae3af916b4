"""Monarch's launcher of torchx applications, which Danaus does not offer."""

from typing import NoReturn

__all__ = ["serve"]


def serve(*arguments: object, **options: object) -> NoReturn:
    raise NotImplementedError(
        "Danaus does not offer serve: use `danaus launch --on`, or danaus.spmd on a job's hosts"
    )
