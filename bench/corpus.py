"""How the time and memory of preparing a corpus grow with its size."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from report import Row, show

SMALL_BYTES = {"bytes": 40 << 20, "a tokenizer": 3 << 20}

PROGRAM = """
import sys, time
from pathlib import Path
from pydoc_data.topics import topics
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from danaus.train import corpus

kind, source = sys.argv[1], Path(sys.argv[2])
encode = corpus.as_bytes
if kind != "bytes":
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(topics.values(), vocab_size=4096, show_progress=False)
    encode = corpus.Tokenizing(Tokenizer.from_str(learner.to_str()), 0, 2)
began = time.process_time()
corpus.write_tokens([str(source)], "text", source.with_name("tokens"), source.parent, encode)
peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(time.process_time() - began, int(peak) / 1024)
"""


def prepare(kind: str, size: int) -> tuple[float, float]:
    """Processor seconds, and the peak of memory in MiB."""
    lines = "".join(json.dumps({"text": text}) + "\n" for text in topics.values())
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "corpus.jsonl")
        with source.open("w") as file:
            for _ in range(size // len(lines)):
                file.write(lines)
            file.write(lines[: lines.rfind("\n", 0, size % len(lines)) + 1])
        printed = subprocess.check_output([sys.executable, "-c", PROGRAM, kind, source], text=True)
    seconds, mebibytes = map(float, printed.split())
    return seconds, mebibytes


def rows() -> Iterator[Row]:
    for kind, size in SMALL_BYTES.items():
        (seconds, memory), (longer, more) = prepare(kind, size), prepare(kind, 10 * size)
        yield Row(
            f"Preparing {size >> 20} MiB of JSON Lines and ten times that, with {kind}",
            f"{seconds:.2f} s and {longer:.2f} s ({longer / seconds:.1f} times); "
            f"{memory:.0f} MiB and {more:.0f} MiB",
            "time in proportion, memory flat",
            longer < 12 * seconds and more < 1.1 * memory,
        )


if __name__ == "__main__":
    show(rows())
