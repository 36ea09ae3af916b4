"""The checkpoints in a run directory: finding, verifying, publishing and pruning them.

A checkpoint is written to a hidden folder, sealed with a manifest of checksums, and renamed.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from danaus.errors import UsageError
from danaus.train import files

FORMAT = 1
KEPT = 3
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    ledger: bytes


class DamagedError(Exception):
    """A checkpoint is not as it was written."""


def newest(out: Path, notes: list[str] | None = None) -> Checkpoint | None:
    """The newest whole checkpoint. Each newer, damaged one adds a sentence to `notes`."""
    for path in reversed(_published(out)):
        try:
            return verify(path)
        except DamagedError as error:
            if notes is not None:
                notes.append(f"checkpoint {path} is damaged: {error}")
    return None


def verify(path: Path) -> Checkpoint:
    """Reads every file. Raises DamagedError, or UsageError for a format from another version."""
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest.pop("sha256") != _seal(manifest):
            raise DamagedError(f"{_MANIFEST} does not match its checksum")
        if manifest["format"] != FORMAT:
            raise UsageError(f"{path} has format {manifest['format']}; this Danaus reads {FORMAT}")
        for name, digest in manifest["files"].items():
            if files.sha256(path / name) != digest:
                raise DamagedError(f"{name} does not match its checksum")
        return Checkpoint(path, manifest["step"], bytes.fromhex(manifest["ledger"]))
    except OSError as error:
        raise DamagedError(f"{Path(error.filename or path).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(f"{_MANIFEST} cannot be parsed") from None


def _seal(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _published(out: Path) -> list[Path]:
    paths = (out / "checkpoints").glob("step-*")
    whole_names = (path for path in paths if re.fullmatch(r"step-\d+", path.name))
    return sorted(whole_names, key=_step)


def _step(path: Path) -> int:
    return int(path.name.split("-")[1])
