"""The checkpoints in a run directory: finding, verifying, publishing and pruning them.

A checkpoint is written to a hidden folder, sealed with a manifest of checksums, and renamed.
"""

import contextlib
import errno
import hashlib
import json
import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from danaus.errors import DanausError, UsageError
from danaus.train import files

FORMAT = 1
KEPT = 3
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    ledger: bytes
    digests: dict[str, str]
    """Each file's SHA-256."""


class DamagedError(Exception):
    """A checkpoint is not as it was written."""


class SaveError(DanausError):
    """A checkpoint or the model could not be written. What was whole before still is."""


def path_of(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step:08}"


def draft_of(out: Path, step: int, writer: str) -> Path:
    """Where `writer` puts a checkpoint's files before it is published."""
    path = path_of(out, step)
    return path.with_name(f".{path.name}.{writer}")


def newest(out: Path, notes: list[str] | None = None) -> Checkpoint | None:
    """The newest whole checkpoint. Each newer, damaged one adds a sentence to `notes`."""
    for path in reversed(_published(out)):
        try:
            return verify(path)
        except DamagedError as error:
            if notes is not None:
                notes.append(f"checkpoint {path} is damaged: {error}")
    return None


def _describe(path: Path) -> Checkpoint:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        # Every format keeps this checksum, which is how damage is told from a later version.
        if manifest.pop("sha256") != _checksum(manifest):
            raise DamagedError(f"{_MANIFEST} does not match its checksum")
        if manifest["format"] != FORMAT:
            raise UsageError(f"{path} has format {manifest['format']}; this Danaus reads {FORMAT}")
        ledger = bytes.fromhex(manifest["ledger"])
        return Checkpoint(path, manifest["step"], ledger, manifest["files"])
    except OSError as error:
        raise DamagedError(f"{_MANIFEST}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedError(f"{_MANIFEST} cannot be parsed") from None


def verify(path: Path) -> Checkpoint:
    """Reads every file. Raises DamagedError, or UsageError for a format from another version."""
    checkpoint = _describe(path)
    for name, digest in checkpoint.digests.items():
        try:
            if files.sha256(path / name) != digest:
                raise DamagedError(f"{name} does not match its checksum")
        except OSError as error:
            raise DamagedError(f"{name}: {error.strerror}") from None
    return checkpoint


@contextlib.contextmanager
def drafting(draft: Path) -> Iterator[None]:
    """Makes the folder, guards it against `sweep`, and removes it unless it was published."""
    try:
        draft.mkdir(parents=True, exist_ok=True)
        with files.locked(draft):
            yield
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def seal(draft: Path, step: int, ledger: bytes) -> None:
    """Adds the manifest, and waits until everything is on the disk."""
    digests = {path.name: files.sha256(path) for path in sorted(draft.iterdir())}
    manifest = {"format": FORMAT, "step": step, "ledger": ledger.hex(), "files": digests}
    files.write_json(draft / _MANIFEST, manifest | {"sha256": _checksum(manifest)})
    files.flush_folder(draft)


def publish(draft: Path, out: Path, step: int) -> bool:
    """Renames a sealed draft, then prunes. False if that step has a whole checkpoint already."""
    path = path_of(out, step)
    try:
        draft.rename(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        with contextlib.suppress(DamagedError):
            verify(path)
            return False
        files.remove_folder(path)
        draft.rename(path)
    files.flush(path.parent)
    files.flush(out)
    # Later ones do not count: a run that is behind them has found them damaged.
    for old in [other for other in _published(out) if _step(other) <= step][:-KEPT]:
        files.remove_folder(old)
    return True


def sweep(out: Path, before: float = math.inf) -> None:
    """Removes what dead writers left of checkpoints for steps below `before`."""
    for path in (out / "checkpoints").glob(".step-*"):
        named = re.match(r"\.step-(\d+)\.", path.name)
        if named and int(named[1]) < before:
            with contextlib.suppress(OSError), files.locked(path):
                shutil.rmtree(path)


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _published(out: Path) -> list[Path]:
    paths = (out / "checkpoints").glob("step-*")
    whole_names = (path for path in paths if re.fullmatch(r"step-\d+", path.name))
    return sorted(whole_names, key=_step)


def _step(path: Path) -> int:
    return int(path.name.split("-")[1])
