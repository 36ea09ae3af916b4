"""The state file and the key file."""

import shutil
import stat
from pathlib import Path

import pytest

from danaus._quorum import Lighthouse
from danaus.errors import AuthenticationError
from waiting import PATIENCE

# Two replicas committed two steps of one microbatch each, and then replica 1 died.
SAMPLE = Path(__file__).parent / "format-1.state"
FORMAT_OFFSET = len(b"danaus lighthouse\n")


@pytest.fixture
def state_file(tmp_path):
    return Path(shutil.copy(SAMPLE, tmp_path / "state"))


def test_a_state_file_of_format_1_is_taken_over(run, state_file):
    status = run.serve(state_file=str(state_file)).status()
    assert (status["term"], status["step"], status["quorum_id"]) == (2, 2, 2)
    assert status["holders"] == [0]
    assert [event["batches"] for event in run.events("commit")] == [[0, 1], [2, 3]]
    assert run.event("evicted")["replica"] == 1


def test_a_record_that_a_kill_cut_short_is_dropped(run, state_file):
    state_file.write_bytes(SAMPLE.read_bytes()[:-1])
    assert run.serve(state_file=str(state_file)).status()["holders"] == [0, 1]


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (0, "is not a Lighthouse's state file"),
        (FORMAT_OFFSET, "has format 3"),
        (FORMAT_OFFSET + 4, "is damaged"),
        (-1, "is damaged"),
    ],
)
def test_a_state_file_that_cannot_be_trusted_is_refused_and_kept(state_file, offset, message):
    content = bytearray(SAMPLE.read_bytes())
    content[offset] ^= 2
    state_file.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Lighthouse(state_file=str(state_file))
    assert state_file.read_bytes() == content


def test_two_lighthouses_cannot_share_a_state_file(run, state_file):
    run.serve(state_file=str(state_file))
    with pytest.raises(ValueError, match="another Lighthouse is using"):
        Lighthouse(state_file=str(state_file))


def test_the_state_file_stays_small(run, tmp_path):
    path = tmp_path / "state"
    run.serve(state_file=str(path), keep_events=False)
    member = run.connect(0, data=bytes(1024))
    member.enter()
    for _ in range(1500):
        member.vote(member.next_plan(PATIENCE))
    member.next_plan(PATIENCE)
    run.lighthouse.close()
    assert path.stat().st_size < 1_200_000
    assert run.serve(state_file=str(path)).status()["commits"] == 1500


FULL_DISK = """
import resource, sys
from danaus._quorum import Lighthouse, Member

lighthouse = Lighthouse(state_file=sys.argv[1], heartbeat_timeout=None, hang_timeout=1e6)
member = Member(lighthouse.address, replica=0, incarnation=1, connect_timeout=None)
member.enter()
member.next_plan()
_, no_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
for limit in sys.argv[2:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 if limit == "full" else no_limit, no_limit))
    member.vote(member.next_plan())
    member.next_plan()
print(*[event.get("cause", event["event"]) for event in lighthouse.events(2)], sep=", ")
lighthouse.close()
"""


def test_a_full_disk_stops_no_commit_and_leaves_no_stale_file_in_use(run, spawn, tmp_path):
    path = str(tmp_path / "state")
    output, _ = spawn("-c", FULL_DISK, path, "full", "full").communicate(timeout=PATIENCE)
    assert output == "commit, File too large, commit\n"
    with pytest.raises(ValueError, match="out of date"):
        Lighthouse(state_file=path)

    path = str(tmp_path / "recovered")
    spawn("-c", FULL_DISK, path, "full", "free").communicate(timeout=PATIENCE)
    assert run.serve(state_file=path).status()["commits"] == 2


def test_a_missing_key_is_made_private(run, key_file):
    run.serve()
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert len(bytes.fromhex(key_file.read_text())) == 32


def test_a_member_with_another_key_is_never_seen(run, tmp_path):
    run.serve()
    with pytest.raises(AuthenticationError, match="DANAUS_KEY_FILE"):
        run.connect(0, key_file=str(tmp_path / "other")).latest(PATIENCE)
    assert run.lighthouse.status()["joiners"] == []
    assert run.lighthouse.events(0, 0) == []


def test_a_key_that_an_editor_saved_again_still_fits(run, key_file):
    run.serve()
    key_file.write_bytes(b"\xef\xbb\xbf " + key_file.read_bytes().strip() + b"\r\n\r\n")
    assert run.connect(0).latest(PATIENCE).founding


@pytest.mark.parametrize(
    ("text", "mode", "message"),
    [("x" * 64, 0o644, "chmod 600"), ("short\n", 0o600, "must hold from 16")],
)
def test_a_weak_key_file_is_refused(key_file, text, mode, message):
    key_file.write_text(text)
    key_file.chmod(mode)
    with pytest.raises((AuthenticationError, ValueError), match=message):
        Lighthouse()
