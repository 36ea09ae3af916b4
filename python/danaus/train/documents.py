"""Reads the user's files as documents: text, JSON Lines, JSON arrays and Parquet."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from danaus import _extras
from danaus.errors import UsageError

MAX_RECORD = 64 << 20
"""Characters in one JSON record."""

Pieces = Iterator[str | None]
"""Text with plain newlines. None ends each document, which ends with a newline."""

_CHUNK = 1 << 20
_HEAD_BYTES = 64 << 10
_PARQUET_ROWS = 256
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    b"": "utf-8-sig",
}
_LITTER = ("__macosx", "desktop.ini", "thumbs.db")
_LIKE_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPREAD_OVER_LINES = re.compile(r"\s*(\[|\{\s*\n)")
_SPACE = re.compile(r"[ \t\n\ufeff]*")
# What cannot be decoded as UTF-16 or UTF-32 becomes this, so that its line can be named.
_MARK_BROKEN, _BROKEN = "danaus.mark_broken", "\ud800"
codecs.register_error(_MARK_BROKEN, lambda error: (_BROKEN, getattr(error, "end", 0)))


def files_of(path: Path, skip: Path) -> list[Path]:
    """A file, or those below a folder in order of name, but for hidden ones and `skip`."""

    def unreadable(error: OSError) -> None:
        raise UsageError(f"--data {error.filename}: {error.strerror}")

    def visible(names: list[str]) -> list[str]:
        return sorted(name for name in names if name[0] != "." and name.lower() not in _LITTER)

    if not os.path.isdir(path):
        return [path]
    found: list[Path] = []
    seen = {skip.resolve()}
    for folder, folders, names in os.walk(path, onerror=unreadable, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = visible(folders)
        found += filter(Path.is_file, (Path(folder, name) for name in visible(names)))
    if not found:
        raise UsageError(f"--data {path}: the folder has no files")
    return found


def read(path: Path, file: io.BufferedReader, field: str) -> Pieces:
    """In flat memory. Raises UsageError, which names the file, the line and the cause."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet" or file.peek(5).startswith(b"PAR1\x15"):
            yield from _parquet(path, file, field)
            return
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = io.BufferedReader(gzip.GzipFile(fileobj=file), _HEAD_BYTES)
        start = file.peek(_HEAD_BYTES)
        encoding = next(name for mark, name in _ENCODINGS.items() if start.startswith(mark))
        head = start.decode(encoding, "ignore")
        errors = "surrogateescape" if encoding == "utf-8-sig" else _MARK_BROKEN
        text = io.TextIOWrapper(file, encoding, errors)
        if not _holds_records(suffix, head, field):
            yield from _plain(path, text)
            return
        is_spread = suffix == ".json" or _SPREAD_OVER_LINES.match(head)
        for line, record in _Values(path, text) if is_spread else _lines(path, text):
            yield from _document(f"--data {path}, line {line}", record, field)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UsageError(f"--data {path}: {getattr(error, 'strerror', None) or error}") from None


def _holds_records(suffix: str, head: str, field: str) -> bool:
    if suffix in (".json", ".jsonl", ".ndjson"):
        return True
    has_field = re.search(rf'"{re.escape(field)}"\s*:', head)
    first, ended, _ = head.lstrip().partition("\n")
    # A first line that is longer than the head is taken to end as it begins.
    is_object = first.startswith("{") and (first.rstrip().endswith("}") or not ended)
    return bool(_LIKE_RECORDS.match(head) and (has_field or is_object or not suffix))


def _plain(path: Path, text: io.TextIOBase) -> Pieces:
    line, last = 1, ""
    while piece := text.read(_CHUNK):
        _check_text(path, line, piece)
        line, last = line + piece.count("\n"), piece[-1]
        yield piece
    if last:
        yield "" if last == "\n" else "\n"
        yield None


def _lines(path: Path, text: io.TextIOBase) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(path, number)
        # Files that were joined each keep their byte-order mark.
        if line := line.removeprefix("\ufeff").strip(" \t\n"):
            _check_text(path, number, line)
            try:
                yield number, json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise _not_json(path, number, error) from None


class _Values:
    """The elements of a JSON array, or objects that follow each other, with their lines."""

    def __init__(self, path: Path, text: io.TextIOBase) -> None:
        self._path, self._text = path, text
        self._buffer, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(strict=False)

    def __iter__(self) -> Iterator[tuple[int, object]]:
        while self._next_character():
            if self._take("["):
                yield from self._elements()
            else:
                yield self._line, self._value()

    def _elements(self) -> Iterator[tuple[int, object]]:
        while not self._take("]"):
            yield self._line, self._value()
            if not self._take(",") and self._next_character() != "]":
                raise _not_json(self._path, self._line, "the array has no comma or end here")

    def _take(self, character: str) -> bool:
        found = self._next_character() == character
        self._at += found
        return found

    def _next_character(self) -> str:
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # A word or an escape that is cut off fails a few characters before the end.
                cut_off = "Unterminated" in error.msg or error.pos > len(self._buffer) - 16
                if cut_off and len(self._buffer) - self._at > MAX_RECORD:
                    raise _too_long(self._path, self._line) from None
                if not (cut_off and self._read_more()):
                    self._advance(error.pos)
                    raise _not_json(self._path, self._line, error) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(self._path, self._line, error) from None
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """It doubles what is left, so a long record is parsed only a few times."""
        if more := self._text.read(max(_CHUNK, len(self._buffer) - self._at)):
            left = self._buffer[self._at :]
            _check_text(self._path, self._line + left.count("\n"), more)
            self._buffer, self._at = left + more, 0
        return bool(more)


def _parquet(path: Path, file: io.BufferedReader, field: str) -> Pieces:
    _extras.require("parquet", f"--data {path}: Parquet")
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=_CHUNK)
        if field not in (columns := table.schema_arrow.names):
            raise _no_field(f"--data {path}", field, columns)
        batches = table.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False)
        for row, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            yield from _document(f"--data {path}, row {row}", record, field)
    except ArrowException as error:
        raise UsageError(f"--data {path}: not Parquet: {error}") from None


def _document(where: str, record: object, field: str) -> Pieces:
    if isinstance(record, dict):
        if field not in record:
            raise _no_field(where, field, list(record))
        if not isinstance(record := record[field], str):
            raise UsageError(f"{where}: {field!r} is not a string")
    elif not isinstance(record, str):
        raise UsageError(f"{where}: not a JSON object")
    if record:
        yield record.replace("\r\n", "\n").removesuffix("\n") + "\n"
        yield None


def _no_field(where: str, field: str, fields: list[str]) -> UsageError:
    shown = [name[:80] for name in fields[:20]]
    return UsageError(f"{where}: no --text-field {field!r}; it has {shown}")


def _not_json(path: Path, line: int, error: object) -> UsageError:
    cause = "nested too deeply" if isinstance(error, RecursionError) else error
    return UsageError(f"--data {path}, line {line}: not JSON: {getattr(cause, 'msg', cause)}")


def _too_long(path: Path, line: int) -> UsageError:
    return UsageError(f"--data {path}, line {line}: longer than {MAX_RECORD:,} characters")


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
            if piece[at] == _BROKEN:
                cause = "a character is broken or cut off"
    line += piece.count("\n", 0, at)
    raise UsageError(f"--data {path}, line {line}: {cause}; save it as UTF-8 text")
