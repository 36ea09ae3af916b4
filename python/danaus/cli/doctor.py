"""`danaus doctor`."""

import dataclasses
import itertools
import json
import math
from typing import Annotated

import typer

from danaus.errors import UsageError

_FORMAT = 1


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    timeout: Annotated[
        float, typer.Option(help="Seconds for the GPUs' trials, and for each scheduler.")
    ] = 120.0,
) -> int:
    """Try this machine's GPUs, RDMA ports, limits and schedulers, and say how to mend them."""
    from danaus._doctor import gpus, machine, schedulers

    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout is {timeout}, but must be a positive number of seconds")
    timeout = min(timeout, 1e6)
    findings = []
    for found in itertools.chain(
        gpus.examine(timeout), machine.examine(), schedulers.examine(timeout)
    ):
        findings.append(found)
        if not as_json:
            print(f"{found.status:8} {found.subject:14} {found.detail}", flush=True)
            if found.advice:
                print(f"{'':23} {found.advice}", flush=True)
    well = all(found.status != "failed" for found in findings)
    if as_json:
        listed = [dataclasses.asdict(found) for found in findings]
        print(json.dumps({"format": _FORMAT, "ok": well, "findings": listed}, indent=2))
    return 0 if well else 1
