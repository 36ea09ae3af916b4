"""torchft's LighthouseServer and LighthouseClient, the command, and bad arguments."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from danaus._quorum import Lighthouse, Member
from danaus.errors import AuthenticationError
from danaus.ft.coordination import LighthouseClient, LighthouseServer
from waiting import PATIENCE

LONG = timedelta(seconds=PATIENCE)
NEVER_MS = 10**9


@pytest.fixture
def connect():
    servers = []

    def start(min_replicas, join_timeout_ms=NEVER_MS):
        servers.append(LighthouseServer("[::]:0", min_replicas, join_timeout_ms, None, NEVER_MS))
        return LighthouseClient(servers[-1].address(), LONG)

    yield start
    for server in servers:
        server.shutdown()


def ask_together(client, names):
    """Returns the quorum's id and names, on which all must agree."""
    with ThreadPoolExecutor(len(names)) as pool:
        quorums = pool.map(lambda name: client.quorum(name, LONG), names)
        (answer,) = {
            (quorum.quorum_id, "".join(member.replica_id for member in quorum.participants))
            for quorum in quorums
        }
    return answer


def test_a_quorum_carries_each_request(connect):
    quorum = connect(1).quorum("a", LONG, "here", "store", 7, 2, data={"k": [1]})
    (member,) = quorum.participants
    assert (member.replica_id, member.address, member.store_address) == ("a", "here", "store")
    assert (member.step, member.world_size, member.data) == (7, 2, {"k": [1]})


def test_the_quorum_id_changes_only_with_the_names(connect):
    client = connect(2, join_timeout_ms=0)
    assert ask_together(client, "ba") == (1, "ab")
    assert ask_together(client, "ab") == (1, "ab")
    assert ask_together(client, "ac") == (2, "ac")


def test_a_quorum_waits_for_all_that_send_heartbeats(connect):
    client = connect(1)
    for name in "abc":
        client.heartbeat(name, LONG)
    assert ask_together(client, "abc") == (1, "abc")


def test_half_of_the_living_make_no_quorum(connect):
    client = connect(1, join_timeout_ms=0)
    client.heartbeat("a", LONG)
    with pytest.raises(TimeoutError):
        client.quorum("b", timedelta(seconds=0.2))


def test_shrink_only_keeps_a_newcomer_waiting(connect):
    client = connect(1)
    client.heartbeat("a", LONG)
    client.heartbeat("b", LONG)
    assert ask_together(client, "ab") == (1, "ab")
    with ThreadPoolExecutor(2) as pool:
        client.heartbeat("c", LONG)
        newcomer = pool.submit(client.quorum, "c", LONG)
        while not newcomer.done():
            for shrink_only in (True, False):
                other = pool.submit(client.quorum, "a", LONG)
                quorum = client.quorum("b", LONG, shrink_only=shrink_only)
                assert other.result().participants == quorum.participants
                assert not shrink_only or len(quorum.participants) == 2
            if len(quorum.participants) == 3:
                break
    assert newcomer.result().quorum_id == 2


def test_a_client_names_what_it_cannot_reach(address, monkeypatch, tmp_path):
    with pytest.raises(TimeoutError, match=f"a Lighthouse at {address}"):
        LighthouseClient(address, timedelta(seconds=0.05))
    server = LighthouseServer(address, 1)
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "other"))
    with pytest.raises(AuthenticationError, match="key"):
        LighthouseClient(address, LONG)
    server.shutdown()


def test_the_command_serves_until_it_is_told_to_end(command):
    process, address = command("--min-replicas", 1, "--bind", "localhost:0")
    assert LighthouseClient(address, LONG).quorum("a", LONG).quorum_id == 1
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_the_command_names_a_port_that_is_taken(run, spawn):
    run.serve()
    flags = ["--min-replicas", 1, "--bind", run.address]
    process = spawn("-m", "danaus", "lighthouse", *flags, stderr=subprocess.PIPE)
    (line,) = process.communicate(timeout=PATIENCE)[1].splitlines()
    assert f"cannot listen on {run.address}" in line
    assert process.returncode == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bind": "localhost"}, "host:port"),
        ({"bind": "localhost:65536"}, "host:port"),
        ({"bind": "localhost:80x"}, "host:port"),
        ({"bind": "not a host:0"}, "neither a host's name"),
        ({"replicas": 1, "min_replicas": 2}, "only 1 replicas"),
        ({"total_steps": -1}, "not between 0 and"),
        ({"hang_timeout": 0}, "above zero"),
    ],
)
def test_bad_arguments_of_a_lighthouse(options, message):
    with pytest.raises(ValueError, match=message):
        Lighthouse(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"incarnation": 0}, "count from 1"),
        ({"replica": 65536}, "below 65536"),
        ({"rank": 1}, "rank 1 of 1"),
        ({"data": bytes(1025)}, "its data 1024"),
    ],
)
def test_bad_arguments_of_a_member(address, options, message):
    with pytest.raises(ValueError, match=message):
        Member(address, **{"incarnation": 1} | options)


def test_calls_out_of_turn_are_refused(run):
    run.serve(replicas=2)
    member, other = run.connect(0), run.connect(1)
    with pytest.raises(ValueError, match="in no quorum"):
        member.vote(member.latest(PATIENCE))
    with pytest.raises(ValueError, match="position is damaged"):
        member.enter(position=b"\x02")
    with pytest.raises(ValueError, match="in exact mode"):
        member.enter(exact=True)
    member.enter()
    other.enter()
    plan = member.next_plan(PATIENCE)
    member.vote(plan)
    with pytest.raises(ValueError, match="already voted"):
        member.vote(plan)
