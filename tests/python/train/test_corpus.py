"""Files as people save them give the same tokens as the clean file."""

import gzip
import json
import tracemalloc

import pyarrow.parquet
import pytest

from danaus.errors import UsageError
from danaus.train import corpus, documents

TEXT = "Première ligne\nsecond line ✓\n"
RECORDS = [{"id": 1, "text": line} for line in TEXT.splitlines()]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2) + "\n"


@pytest.fixture
def tokens(tmp_path):
    def tokens(*paths, field="text"):
        corpus.write_tokens(map(str, paths), field, tmp_path / ".tokens", tmp_path / "run")
        return (tmp_path / ".tokens").read_bytes()

    return tokens


@pytest.mark.parametrize(
    ("name", "clean"),
    [
        *((name, TEXT) for name in ("a.txt", "a")),
        *((name, LINES) for name in ("a.jsonl", "A.JSONL", "a.json", "a", "a.txt")),
        *((name, ARRAY) for name in ("a.json", "a.jsonl", "a")),
        ("a.json", json.dumps(TEXT.splitlines()) + "\n"),
        ("a.json", LINES.replace(', "text"', ',\n "text"')),
        ("a.json", "".join(json.dumps(record, indent=1) + "\n" for record in RECORDS)),
    ],
    ids=lambda value: value[:7],
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.removesuffix("\n").encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
    ids=["plain", "mark", "utf-16", "utf-32", "crlf", "no-last-newline", "gzip"],
)
def test_ways_of_saving(tokens, tmp_path, name, clean, save):
    (tmp_path / name).write_bytes(save(clean))
    assert tokens(tmp_path / name) == TEXT.encode()


def test_json_lines_skip_blanks_and_take_a_field(tokens, tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b'\n{"body": "a"}\n  \n{"body": ""}\n{"body": "b\\n"}\n'))
    assert tokens(path, field="body") == b"a\nb\n"


def test_a_folder_is_read_in_order_without_hidden_files_loops_or_the_run(tokens, tmp_path):
    for name in [
        "b.txt",
        "a.txt",
        ".DS_Store",
        "Thumbs.db",
        "sub/c.txt",
        ".git/d",
        "run/events.jsonl",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert tokens(tmp_path) == b"a.txt\nb.txt\nsub/c.txt\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: byte 0xe9 is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: a NUL byte"),
        ("a.txt.gz", gzip.compress(b"text" * 100, mtime=0)[:-9], "ended before"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1: not JSON"),
        ("a.jsonl", b"[1]\n", "line 1: not a JSON object"),
        (
            "a.jsonl",
            b'{"id": 1, "body": "a"}\n',
            r"no --text-field 'text'; it has \['id', 'body'\]",
        ),
        ("a.jsonl", b'{"text": null}\n', "'text' is not a string"),
        ("a.parquet", b"PAR1", "not Parquet"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n{', "line 4: not JSON: the array has no"),
        ("a.json", b'[{"text": "a"},\n{"text":\n oops}]', "line 3: not JSON"),
        ("a.json", b'[{"text": "a"},\n', "line 2: not JSON"),
        ("a.json", b'[\n{"text": "caf\xe9"}]', "line 2: byte 0xe9"),
        ("a.json", b'{\n"rows": []}', r"line 1: no --text-field 'text'; it has \['rows'\]"),
        ("a", b'{"body": "a"}', "line 1: no --text-field"),
        ("c4.00000-of-01024", b'{"body": "a"}\n{"body": "b"}\n', "line 1: no --text-field"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: a character is broken"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_named_with_the_cause(tokens, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{words}"):
        tokens(tmp_path / name)


def test_parquet_is_known_by_its_contents(tokens, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "shard")
    assert tokens(tmp_path / "shard") == TEXT.encode()
    with pytest.raises(UsageError, match=r"it has \['id', 'text'\]"):
        tokens(tmp_path / "shard", field="body")
    with pytest.raises(UsageError, match="row 1: 'id' is not a string"):
        tokens(tmp_path / "shard", field="id")


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_an_array_may_be_cut_anywhere(tokens, tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(documents, "_CHUNK", chunk)
    records = [{"n": -1.5e10, "ok": False, "text": "😀" * count} for count in range(1, 20)]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    assert tokens(tmp_path / "a.json").decode().split() == [r["text"] for r in records]


@pytest.mark.parametrize("start", ['{"text": "', '[{"text": "'])
def test_a_record_past_the_limit_is_refused(tokens, tmp_path, monkeypatch, start):
    monkeypatch.setattr(documents, "MAX_RECORD", 1000)
    (tmp_path / "a.json").write_text("\n" + start + "x" * (3 << 20) + '"}')
    with pytest.raises(UsageError, match="line 2: longer than 1,000 characters"):
        tokens(tmp_path / "a.json")


def test_an_empty_folder_is_refused(tokens, tmp_path):
    with pytest.raises(UsageError, match="the folder has no files"):
        tokens(tmp_path)


@pytest.mark.parametrize("is_array", [False, True])
def test_memory_does_not_grow_with_the_file(tmp_path, is_array):
    size = 32 << 20
    array = json.dumps([{"text": "x" * (size >> 10)}] * 1024)
    (tmp_path / "a.txt").write_text(array if is_array else "x" * size)
    tracemalloc.start()
    try:
        corpus.write_tokens(
            [str(tmp_path / "a.txt")], "text", tmp_path / "tokens", tmp_path / "run"
        )
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()
