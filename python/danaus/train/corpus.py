"""Turns the user's files, or the built-in text, into one file of tokens."""

import hashlib
import io
import os
import re
import sys
import sysconfig
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from danaus.errors import UsageError
from danaus.train import documents
from danaus.train.documents import Pieces

Encode = Callable[[Pieces], Iterator[bytes]]

_READ_BYTES = 64 << 10
_PASSAGE, _BATCH = 16 << 10, 512 << 10
# Tokenizers begin a token at the space before a word, so a cut there changes nothing.
_LAST_GAP = re.compile(r".*\S(?= \w)", re.DOTALL)


def as_bytes(pieces: Pieces) -> Iterator[bytes]:
    """The built-in models' tokens: the text in UTF-8."""
    return (piece.encode(errors="replace") for piece in pieces if piece)


@dataclass(frozen=True)
class Tokenizing:
    """A pretrained model's tokens, with `end` after each document."""

    tokenizer: Any
    """A `tokenizers.Tokenizer`."""
    end: int | None
    token_bytes: int

    def __call__(self, pieces: Pieces) -> Iterator[bytes]:
        batch: list[tuple[str, bool]] = []
        size = 0
        for passage in _passages(pieces):
            batch.append(passage)
            if (size := size + len(passage[0])) >= _BATCH:
                yield self._encode(batch)
                batch, size = [], 0
        yield self._encode(batch)

    def _encode(self, batch: list[tuple[str, bool]]) -> bytes:
        # JSON may hold half of a surrogate pair.
        texts = [text.encode(errors="replace").decode() for text, _ in batch]
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        tokens = array("H" if self.token_bytes == 2 else "I")
        for encoding, (_, ends) in zip(encodings, batch, strict=True):
            tokens.extend(encoding.ids)
            if ends and self.end is not None:
                tokens.append(self.end)
        return tokens.tobytes()


def _passages(pieces: Pieces) -> Iterator[tuple[str, bool]]:
    """Short texts, and whether each ends a document."""
    text = ""
    for piece in pieces:
        if piece is None:
            yield text, True
            text = ""
            continue
        text, start = text + piece, 0
        while len(text) - start > _PASSAGE:
            gap = _LAST_GAP.match(text, start, start + _PASSAGE)
            stop = gap.end() if gap else start + _PASSAGE
            yield text[start:stop], False
            start = stop
        text = text[start:]


def write_tokens(
    paths: Iterable[str], text_field: str, target: Path, skip: Path, encode: Encode = as_bytes
) -> str:
    """Writes the tokens of `paths`, or of the built-in text if there are none, in flat memory.

    Folders are read without `skip`, the run's own directory. Returns the tokens' SHA-256.
    """
    files = [file for path in paths for file in documents.files_of(Path(path), skip)]
    digest = hashlib.sha256()
    shown = bool(files and sys.stderr and sys.stderr.isatty())
    bar = Progress(console=Console(stderr=True), transient=True, disable=not shown)
    with target.open("wb") as sink, bar:
        for tokens in encode(_read(files, text_field, bar) if files else _built_in()):
            digest.update(tokens)
            sink.write(tokens)
        sink.flush()
        os.fsync(sink.fileno())
    return digest.hexdigest()


def _read(files: list[Path], field: str, bar: Progress) -> Pieces:
    sizes = [path.stat().st_size if os.path.isfile(path) else 0 for path in files]
    task, done = bar.add_task("Tokenizing", total=sum(sizes) or None), 0
    for path, size in zip(files, sizes, strict=True):
        try:
            file: io.BufferedReader = io.BufferedReader(io.FileIO(path), _READ_BYTES)
        except OSError as error:
            raise UsageError(f"--data {path}: {error.strerror}") from None
        with file:
            unshown = 0
            for piece in documents.read(path, file, field):
                yield piece
                if size and (unshown := unshown + len(piece or "")) > _BATCH:
                    bar.update(task, completed=done + os.lseek(file.fileno(), 0, os.SEEK_CUR))
                    unshown = 0
        bar.update(task, completed=(done := done + size))


def _built_in() -> Pieces:
    from pydoc_data.topics import topics

    for topic in topics.values():
        yield from (topic, None)
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield from (source.read_text(encoding="utf-8", errors="replace"), None)
