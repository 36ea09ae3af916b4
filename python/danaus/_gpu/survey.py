"""Asking the driver from another process, since a driver that has started cannot be masked or
forked, and a broken one may hang."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from danaus import _device, _gpu

TIMEOUT_SECONDS = 120.0


def devices(masks: Mapping[str, str] | None = None) -> list["_device.Device"]:
    """The GPUs that a process would see. Empty if the driver does not work."""
    found: list[_device.Device] = ask(__name__, masks or {}).get("devices", [])
    return found


def ask(module: str, masks: Mapping[str, str], seconds: float = TIMEOUT_SECONDS) -> dict[str, Any]:
    """Runs a module, and merges what it tells. "ended" says how it did, if not well."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", module],
            env={**os.environ, **masks},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        output, ended = late.stdout or b"", f"no answer in {seconds:g} s"
    else:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"the process ended with status {done.returncode}: {last_words}"
        output, ended = done.stdout, ending.removesuffix(": ") if done.returncode else ""
    facts: dict[str, Any] = {"ended": ended} if ended else {}
    # Vendors' libraries write there too.
    for line in output.splitlines():
        if line.startswith(b'{"danaus": '):
            facts |= json.loads(line)["danaus"]
    return facts


def tell(**facts: object) -> None:
    print("\n" + json.dumps({"danaus": facts}), flush=True)


if __name__ == "__main__":
    # CUDA's driver is the machine's, but HIP may be found only through torch, which is slow.
    tell(**(_gpu.open_driver() if _gpu.platform() == "rocm" else _device.open()))
