"""Short text files that a person has saved: configs and lists of hosts."""

import codecs
from pathlib import Path

from danaus.errors import UsageError

MOST_BYTES = 1 << 20


def read_text(path: Path, what: str) -> str:
    """With plain newlines. Raises UsageError, which begins with `what`."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{what}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"{what}: larger than {MOST_BYTES >> 20} MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{what}, line {line}: not UTF-8; save it as UTF-8 text") from None
    if "\0" in text:
        raise UsageError(f"{what}: binary, or UTF-16 with no byte-order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
