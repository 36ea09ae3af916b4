"""Turns the user's files, or the built-in text, into one file of tokens: UTF-8 bytes."""

import codecs
import gzip
import hashlib
import io
import json
import os
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from danaus.errors import UsageError

MAX_JSON_LINE = 64 << 20
_CHUNK = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    b"": "utf-8-sig",
}
_NOT_OFFERED = {".parquet": "Parquet is", ".json": "JSON other than JSON Lines (.jsonl) is"}


def write_tokens(paths: Iterable[str], text_field: str, target: Path, skip: Path) -> str:
    """Writes the tokens of `paths`, or of the built-in text if there are none, in flat memory.

    Folders are read without `skip`, the run's own directory. Returns the tokens' SHA-256.
    """
    files = [file for path in paths for file in _files(Path(path), skip)]
    pieces = (
        (piece for file in files for piece in _read(file, text_field)) if files else _built_in()
    )
    digest = hashlib.sha256()
    with target.open("wb") as sink:
        for piece in pieces:
            tokens = piece.encode(errors="replace")
            digest.update(tokens)
            sink.write(tokens)
        sink.flush()
        os.fsync(sink.fileno())
    return digest.hexdigest()


def _built_in() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield source.read_text(encoding="utf-8", errors="replace")


def _files(path: Path, skip: Path) -> list[Path]:
    def unreadable(error: OSError) -> None:
        raise UsageError(f"--data {error.filename}: {error.strerror}")

    if not os.path.isdir(path):
        return [path]
    found: list[Path] = []
    seen = {skip.resolve()}
    for folder, folders, names in os.walk(path, onerror=unreadable, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        found += filter(Path.is_file, files)
    if not found:
        raise UsageError(f"--data {path}: the folder has no files")
    return found


def _read(path: Path, text_field: str) -> Iterator[str]:
    """The file's text in pieces, with plain newlines and one at the end."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with path.open("rb") as file:
            if suffix in _NOT_OFFERED:
                raise UsageError(f"--data {path}: {_NOT_OFFERED[suffix]} not offered yet")
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            start = source.peek(4)
            encoding = next(name for mark, name in _ENCODINGS.items() if start.startswith(mark))
            text = io.TextIOWrapper(source, encoding, errors="surrogateescape")
            if suffix in (".jsonl", ".ndjson"):
                yield from _json_lines(path, text, text_field)
            else:
                yield from _plain(path, text)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UsageError(f"--data {path}: {getattr(error, 'strerror', None) or error}") from None


def _plain(path: Path, text: io.TextIOBase) -> Iterator[str]:
    line, last = 1, "\n"
    while piece := text.read(_CHUNK):
        _check_text(path, line, piece)
        line, last = line + piece.count("\n"), piece[-1]
        yield piece
    if last != "\n":
        yield "\n"


def _json_lines(path: Path, text: io.TextIOBase, field: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_JSON_LINE + 1), ""), 1):
        where = f"--data {path}, line {number}"
        if len(line) > MAX_JSON_LINE:
            raise UsageError(f"{where}: longer than {MAX_JSON_LINE:,} characters")
        if line.isspace():
            continue
        _check_text(path, number, line)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{where}: not JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(record, dict):
            raise UsageError(f"{where}: not a JSON object")
        if field not in record:
            raise UsageError(f"{where}: no --text-field {field!r}; it has {list(record)[:20]}")
        if not isinstance(value := record[field], str):
            raise UsageError(f"{where}: {field!r} is not a string")
        if value:
            yield value.replace("\r\n", "\n").removesuffix("\n") + "\n"


def _check_text(path: Path, line: int, piece: str) -> None:
    if (at := piece.find("\0")) >= 0:
        cause = "a NUL byte: the file is binary, or UTF-16 with no byte-order mark"
    else:
        try:
            piece.encode()
            return
        except UnicodeEncodeError as error:
            at = error.start
            cause = f"byte 0x{ord(piece[at]) & 0xFF:02x} is not UTF-8"
    line += piece.count("\n", 0, at)
    raise UsageError(f"--data {path}, line {line}: {cause}; save it as UTF-8 text")
