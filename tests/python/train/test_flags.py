"""Bad flags and data give one line and status 2, before any process starts."""

import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from danaus import cli
from danaus.train import checkpoints, memory
from danaus.train.preparation import prepared


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the command up to where it would start processes. Gives its settings, or its line."""
    started = []
    run = types.SimpleNamespace(run=lambda settings, _: started.append(settings) or 0)
    monkeypatch.setitem(sys.modules, "danaus.train.run", run)
    monkeypatch.setattr(memory, "available", lambda: 16 << 30)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("Some words to learn from.\n" * 200)

    def train(arguments):
        monkeypatch.setattr(sys, "argv", ["danaus", "train", *arguments.split()])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        if started:
            assert exit.value.code == 0
            return started.pop()
        assert exit.value.code == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return train


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--replicas 0", "--replicas must be from 1"),
        ("--replicas 65", "--replicas must be from 1 to 64"),
        ("--out x\udcff", "not a path in UTF-8"),
        ("--replicas two", "--replicas"),
        ("--procs 0", "--procs must be from 1"),
        ("--steps -1", "--steps must be from 1"),
        ("--stepz 3", "--stepz"),
        ("--model huge", "tiny, small"),
        ("--lr nan", "--lr must be above zero and finite"),
        ("--lr 0", "--lr must be above zero"),
        ("--seed -1", "--seed must be from 0"),
        ("--procs 2 --batch-size 3", "cannot share --batch-size 3 evenly"),
        ("--sync gossip", "ddp, diloco, localsgd"),
        ("--sync diloco --exact", "--exact needs --sync ddp"),
        ("--microbatches 8", "--microbatches needs --exact"),
        ("--sync-every 5", "--sync-every needs --sync diloco or localsgd"),
        ("--quantize", "--quantize needs --sync diloco"),
        ("--sync diloco --fragments 3", "must divide --sync-every 20"),
        ("--sync diloco --fragments 5", "the 4 layers"),
        ("--sync diloco --fragments 2 --fragment-delay 10", "less than the 10 steps"),
        ("--fault kill,melt", "no kind 'melt'"),
        ("--fault kill --replicas 1", "last holder"),
        ("--fault kill --fault-every soon", "such as 500ms"),
        ("--fault kill --fault-every 0s", "above zero"),
        ("--fault-every 2s", "--fault-every needs --fault"),
        ("--hang-timeout -1s", "such as 500ms"),
        ("--checkpoint-every 0", "--checkpoint-every must be from 1"),
        ("--model ./nowhere", "there is no such folder"),
        ("--clip -1", "--clip must be finite"),
        ("--exact --accumulate 2", "--exact takes --microbatches"),
        ("--on mars", "--on must be one of local, process, slurm"),
        ("--hosts a,b", "'a' is not a worker's address"),
        ("--hosts a:1,b:70000", "'b:70000' is not a worker's address"),
        ("--hosts fd00::1:5", "[fd00::1]:26600"),
        ("--hosts a:1,tcp://a:01", "names tcp://a:01 twice"),
        ("--hosts ,", "at least one worker"),
        ("--hosts a:1 --on slurm", "--hosts names running workers"),
        ("--hosts a:1 --spares 1", "need 2 hosts, and --hosts has 1"),
        ("--hosts a:1,b:1 --replicas-per-host 1", "need 4 hosts, and --hosts has 2"),
        ("--hosts a:1,b:1 --fault host", "2 share a host"),
        ("--hosts a:1 --host-timeout 0", "--host-timeout must be above zero"),
        ("--spares 1", "--spares needs --on or --hosts"),
        ("--gpus 1", "--gpus needs --on"),
        ("--on slurm --on-option partition", "must be NAME=VALUE"),
        ("--on slurm --hosts-per-replica 0", "--hosts-per-replica must be from 1"),
        ("--on slurm --hosts-per-replica 3 --batch-size 4", "on each of 3 hosts cannot share"),
        ("--resume", "--resume needs --out"),
        ("--resume --out nowhere", "holds no run to resume"),
        ("--out text.txt", "Not a directory"),
        ("--out=", "needs a path"),
        ("--data absent.txt", "absent.txt: No such file"),
        ("--data /dev/null", "is empty"),
        ("--data text.txt --seq-len 2000", "it has 5,200 tokens"),
        ("--model llama3-8b", "does not fit in memory: 4 replicas x (29.9 weights + "),
    ],
)
def test_refusal_names_its_cause_and_leaves_nothing(train, tmp_path, arguments, words):
    assert words in train(arguments)
    assert os.listdir(tmp_path) == ["text.txt"]


def test_defaults_are_the_contracts(train, tmp_path):
    settings = train("")
    assert (settings.replicas, settings.procs, settings.steps) == (4, 1, 300)
    assert (settings.model, settings.batch_size, settings.seq_len) == ("tiny", 4, 128)
    assert (settings.sync, settings.sync_every, settings.microbatches) == ("ddp", 20, 16)
    assert settings.out.parent == tmp_path / "runs"
    assert settings.tokens_path.stat().st_size > 1_000_000


def test_default_batch_is_rounded_up_for_the_ranks(train):
    assert train("--data text.txt --procs 3").batch_size == 6


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2s", 2), ("3m", 180), ("250ms", 0.25), ("1.5", 1.5), (".5", 0.5), ("1H30min", 5400)],
)
def test_durations(train, text, seconds):
    assert train(f"--data text.txt --hang-timeout {text}").hang_timeout == seconds


def test_fault_kinds_are_joined(train):
    assert train("--data text.txt --fault kill,nan --fault kill").fault == ("kill", "nan")


def test_a_run_is_not_overwritten(train):
    train("--data text.txt --out run")
    assert "add --resume" in train("--data text.txt --out run")


def test_a_users_own_file_is_not_overwritten(train, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/tokens.bin").write_text("mine")
    assert "would replace" in train("--data text.txt --out .")
    assert (tmp_path / "data/tokens.bin").read_text() == "mine"


def test_a_directory_in_use_is_refused(train, tmp_path):
    with prepared(tmp_path / "run", data=("text.txt",)):
        assert "in use" in train("--out run --resume")


def test_resume_keeps_the_maths_and_may_change_the_size(train):
    train("--data text.txt --out run --seed 7 --exact --microbatches 4 --steps 50 --fault kill")
    settings = train("--out run --resume --replicas 2 --procs 2")
    assert (settings.seed, settings.exact, settings.microbatches, settings.steps) == (
        7,
        True,
        4,
        50,
    )
    assert (settings.replicas, settings.procs, settings.fault) == (2, 2, ())
    assert "cannot change --seed: the run has 7, not 0" in train("--out run --resume --seed 0")


def test_resume_needs_the_data_only_if_the_tokens_are_lost(train, tmp_path):
    tokens = train("--data text.txt --out run").tokens_path
    (tmp_path / "text.txt").write_text("Other words.\n" * 200)
    assert train("--out run --resume").resume
    tokens.write_bytes(b"damaged")
    assert "the data has changed" in train("--out run --resume")


def test_resume_cannot_go_backward(train, tmp_path):
    out = train("--data text.txt --out run").out
    path = checkpoints.path_of(out, 40)
    path.mkdir(parents=True)
    checkpoints.seal(path, 40, b"")
    assert "behind the run, at step 40" in train("--out run --resume --steps 30")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda record: record.update(format=2), "has format 2"),
        (lambda record: record["flags"].pop("seed"), "is damaged"),
        (lambda record: record["flags"].update(steps="many"), "is damaged: steps"),
        (lambda record: record["flags"].update(data=[3]), "is damaged: data"),
    ],
)
def test_resume_refuses_a_record_that_it_cannot_read(train, change, words):
    path = train("--data text.txt --out run").out / "settings.json"
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))
    assert words in train("--out run --resume")


def test_a_refusal_imports_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "danaus", "train", "--data", "absent"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "danaus.train.corpus" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("cgroup", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")],
)
def test_memory_is_limited_by_a_parent_cgroup(tmp_path, cgroup, file):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal: 9000 kB\nMemAvailable: 8000 kB\n")
    (tmp_path / "proc/self/cgroup").write_text(cgroup + "\n")
    assert memory.available(tmp_path) == 8000 * 1024
    limit = tmp_path / "sys/fs/cgroup" / file
    limit.parent.mkdir(parents=True)
    limit.write_text("4096\n")
    assert memory.available(tmp_path) == 4096


CONFIG = """\
replicas = 2
data = "../text.txt"
fault = ["kill", "nan"]
fault-every = 2.5
hang_timeout = "1m"
exact = true
lr = 1
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_holds_flags_and_the_command_line_wins(train, tmp_path, encoding, newline):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/a.toml").write_text(CONFIG.rstrip(), encoding, newline=newline)
    configured = train("--replicas 3 --config configs/a.toml --out a")
    flags = "--replicas 3 --data text.txt --fault kill,nan --fault-every 2.5 --hang-timeout 60"
    assert configured.flags() | {"out": ""} == (
        train(f"{flags} --exact --lr 1 --out b").flags() | {"out": ""}
    )


def test_stored_flags_are_still_read(train):
    shutil.copy(Path(__file__).with_name("format-1-pretrained") / "flags.toml", ".")
    settings = train("--config flags.toml --model tiny --data text.txt --out a")
    assert (settings.exact, settings.microbatches, settings.hang_timeout) == (True, 2, 600)


def test_the_manuals_config_is_accepted(train, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/train.md").read_text()
    (tmp_path / "a.toml").write_text(manual.split("```toml\n")[1].partition("```")[0])
    assert train("--config a.toml --data text.txt --out a").fault_every == 180


def test_a_run_records_flags_that_repeat_it(train, tmp_path):
    (tmp_path / 'a"\\é\x7f.txt').write_text("Other words.\n" * 300)
    hosts = "--on slurm --on-option partition=a,b --spares 1 --sync diloco --quantize"
    first = train(f'--data a"\\é\x7f.txt --lr 1e-5 {hosts} --out a')
    again = train("--config a/flags.toml --out b")
    assert again.flags() | {"out": ""} == first.flags() | {"out": ""}
    assert train("--resume --out a").options == {"partition": "a,b"}
    assert train("--resume --out a --on local").spares == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nreplica = 2", "line 2: there is no flag 'replica'; did you mean replicas?"),
        ("steps = 1\nreplicas = 2.5", "line 2: replicas must be a whole number, not 2.5"),
        ("exact = 'yes'", 'exact must be true or false, not "yes"'),
        ("steps = true", "steps must be a whole number, not true"),
        ("data = [[]]", "data must be a string"),
        ("seq-len = 8\nseq_len = 8", "line 2: seq_len is given twice"),
        ("[train]\nsteps = 1", "line 1: flags stand at the top of the file, not under [train]"),
        ("steps: 3", "not TOML: Expected '=' after a key in a key/value pair (at line 1"),
        ("format = 2", "it has format 2"),
        ("steps = 1\n# \udce9", "line 2: not UTF-8"),
        ("s\0t\0", "UTF-16 with no byte-order mark"),
        ('"\\u001b[2J" = 1', "no flag '\\x1b[2J'"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep-list"),
        pytest.param("a." * 400_000 + "a = 1", "nested too deeply", id="deep-key"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_config_is_refused_with_its_line(train, tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text, errors="surrogateescape")
    line = train("--config a.toml")
    assert line.startswith("danaus: --config a.toml")
    assert words in line


def test_hosts_may_stand_in_a_file(train, tmp_path):
    (tmp_path / "hosts").write_text(
        "# rack 1\nA:1, b:2;\n\n[::1]:3 # spare", "utf-16", newline="\r\n"
    )
    hosts = train("--data text.txt --hosts @hosts --hosts tcp://c:4/").hosts
    assert hosts == ("tcp://A:1", "tcp://b:2", "tcp://[::1]:3", "tcp://c:4")
    (tmp_path / "hosts").write_text("a:1\nb slots=8")
    assert "--hosts @hosts, line 2: 'b' is not" in train("--hosts @hosts")
