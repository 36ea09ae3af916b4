"""What happens before any process starts: checking the flags, and making the run directory."""

import contextlib
import json
import os
import time
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from danaus.errors import UsageError
from danaus.replicas import journal
from danaus.replicas.where import Where, flag
from danaus.train import checkpoints, corpus, files, memory
from danaus.train.settings import Settings

_RECORD = "settings.json"
# It covers `data/` too.
_FORMAT = 1
_SIGNS_OF_A_RUN = (_RECORD, "events.jsonl", "summary.json", "checkpoints", "model")
# A resumed run keeps these flags, and takes those as its defaults.
_FIXED = (
    *("model", "data", "text_field", "batch_size", "seq_len", "lr", "seed"),
    *("sync", "sync_every", "fragments", "fragment_delay", "quantize", "exact", "microbatches"),
    "accumulate",
)
_INHERITED = (
    *("replicas", "procs", "steps", "clip", "checkpoint_every", "eval_every"),
    *("hang_timeout", "join_timeout"),
)
# Inherited together, unless the user names other hosts.
_HOSTS = tuple(Where.__dataclass_fields__)
# A record that lacks one of these has its default.
_OPTIONAL = ("accumulate", "clip", "eval_every", *_HOSTS)
_LISTS = ("data", "hosts", "on_option")


@contextlib.contextmanager
def prepared(out: Path | None, **given: Any) -> Iterator[Settings]:
    """Checks the flags that the user gave, writes the tokens, and holds the directory's lock.

    Raises UsageError, and then leaves nothing new behind.
    """
    record = _read_record(out) if given.get("resume") else None
    if record:
        given = _with_recorded(given, record["flags"])
    settings = Settings.of(out or new_directory(), **given)
    settings.check()
    check_name(settings.out)
    if settings.is_one_machine:
        memory.check_fit(settings)
    with contextlib.ExitStack() as held:
        try:
            with contextlib.ExitStack() as undo:
                _make_directory(settings.out, undo)
                held.enter_context(files.locked(settings.out))
                _fill_directory(settings, record, undo)
                undo.pop_all()
        except BlockingIOError:
            raise UsageError(
                f"--out {settings.out} is in use by a run that has not ended"
            ) from None
        except OSError as error:
            raise UsageError(f"--out {settings.out}: {error.strerror}") from None
        yield settings


def check_name(out: Path) -> None:
    try:
        str(out).encode()
    except UnicodeEncodeError:
        raise UsageError(f"--out {os.fsencode(out)!r} is not a path in UTF-8") from None


def new_directory() -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    path, count = Path("runs", name), 1
    while path.exists():
        count += 1
        path = Path("runs", f"{name}-{count}")
    return path


def _read_record(out: Path | None) -> dict[str, Any]:
    if out is None:
        raise UsageError("--resume needs --out, the directory of the run to go on with")
    path = out / _RECORD
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        if record["format"] != _FORMAT:
            raise UsageError(f"{path} has format {record['format']}; this Danaus reads {_FORMAT}")
        recorded = {name: getattr(Settings, name) for name in _OPTIONAL} | record["flags"]
        flags = {name: recorded[name] for name in _FIXED + _INHERITED + _HOSTS}
        return {"flags": _typed(flags), "tokens": record["tokens_sha256"]}
    except FileNotFoundError:
        raise UsageError(f"--out {out} holds no run to resume") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise UsageError(f"{path} is damaged: it has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def _typed(flags: dict[str, Any]) -> dict[str, Any]:
    """Raises TypeError unless JSON's values have the types of Settings' fields."""
    types = typing.get_type_hints(Settings)
    for name, value in flags.items():
        if name in _LISTS:
            fits = isinstance(value, list | tuple) and all(isinstance(path, str) for path in value)
        else:
            fits = isinstance(value, types[name]) or (
                isinstance(value, int) and issubclass(float, types[name])
            )
        if not fits:
            raise TypeError(f"{name} cannot be {value!r}")
    return flags | {name: tuple(flags[name]) for name in _LISTS}


def _with_recorded(given: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
    for name in _FIXED:
        if name in given and given[name] != recorded[name]:
            raise UsageError(
                f"--resume cannot change {flag(name)}: the run has {_shown(recorded[name])}, "
                f"not {_shown(given[name])}"
            )
    if given.keys() & {"on", "hosts"}:
        recorded = {name: value for name, value in recorded.items() if name not in _HOSTS}
    return recorded | given


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(value) or "the built-in data"
    return ("it on" if value else "it off") if isinstance(value, bool) else str(value)


def _make_directory(path: Path, undo: contextlib.ExitStack) -> None:
    for folder in (*reversed(path.parents), path):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            undo.callback(_remove_if_empty, folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _fill_directory(
    settings: Settings, record: dict[str, Any] | None, undo: contextlib.ExitStack
) -> None:
    out = settings.out
    if record:
        journal.check_format(out)
        checkpoints.sweep(out)
        _check_checkpoint(settings)
    elif any((out / name).exists() for name in _SIGNS_OF_A_RUN):
        raise UsageError(f"--out {out} holds a run: add --resume to go on with it")
    elif taken := [p for p in (settings.tokens_path, settings.preset.copy) if p and p.exists()]:
        raise UsageError(f"--out {out} has a file that the run would replace: {taken[0]}")
    _make_directory(settings.tokens_path.parent, undo)
    encode = _prepare_model(settings, undo)
    if record and _holds(settings.tokens_path, record["tokens"]):
        digest = record["tokens"]
    else:
        undo.callback(settings.tokens_path.unlink, missing_ok=True)
        digest = corpus.write_tokens(
            settings.data, settings.text_field, settings.tokens_path, out, encode
        )
        _check_length(settings)
        if record and digest != record["tokens"]:
            raise UsageError(
                f"--resume: {settings.tokens_path} is lost or damaged, "
                "and the data has changed since it was written"
            )
    content = {"format": _FORMAT, "flags": settings.flags(), "tokens_sha256": digest}
    files.write_json(out / _RECORD, content)


def _prepare_model(settings: Settings, undo: contextlib.ExitStack) -> corpus.Encode:
    """Copies a pretrained model. Gives what turns text into the model's tokens."""
    if (copy := settings.preset.copy) is None:
        return corpus.as_bytes
    from danaus.train import pretrained

    if not copy.exists():
        pretrained.make_copy(settings.model, copy)
        undo.callback(files.remove_folder, copy)
    return pretrained.tokenizing(settings.model, settings.preset)


def _holds(path: Path, digest: str) -> bool:
    return path.exists() and files.sha256(path) == digest


def _check_checkpoint(settings: Settings) -> None:
    checkpoint = checkpoints.newest(settings.out)
    if checkpoint and checkpoint.step > settings.steps:
        raise UsageError(f"--steps {settings.steps} is behind the run, at step {checkpoint.step}")


def _check_length(settings: Settings) -> None:
    length = settings.tokens_path.stat().st_size // settings.preset.token_bytes
    needed = (settings.batch_size + 1) * settings.seq_len + 1
    if length == 0:
        raise UsageError(f"--data {_shown(settings.data)} is empty")
    if length < needed:
        raise UsageError(
            f"the data is too short: it has {length:,} tokens, and a microbatch of "
            f"{settings.batch_size} x {settings.seq_len} and a held-out sequence need {needed:,}"
        )
