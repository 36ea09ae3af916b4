"""What is particular to groups that span hosts. All the hosts here are on loopback."""

import contextlib
import os
import socket

import numpy as np
import pytest

from danaus import _link
from danaus._collective import Group
from danaus.errors import AbortedError, PeerError
from waiting import PATIENCE

MIB = 1 << 20


@pytest.fixture
def on_hosts(monkeypatch, tmp_path):
    """Makes a member on each of the hosts that are named."""
    monkeypatch.setenv("DANAUS_INTERFACE", "127.0.0.1")
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))
    monkeypatch.setenv("DANAUS_LINK_TIMEOUT", str(PATIENCE))
    with contextlib.ExitStack() as stack:

        def make(hosts):
            for host in hosts:
                monkeypatch.setenv("DANAUS_HOST_ID", host)
                yield stack.enter_context(contextlib.closing(Group(PATIENCE)))

        yield lambda hosts: list(make(hosts))


def regroup(groups, epoch=1):
    for group in groups:
        group.configure(epoch, [member.address for member in groups])
    return groups


def finish(works):
    for work in list(works):
        work.wait()


def tcp_bytes_of(groups, call):
    finish(group.barrier() for group in groups)
    before, _ = _link.traffic()
    finish(map(call, groups))
    return _link.traffic()[0] - before


def sockets():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(f"/proc/self/fd/{fd}"))
    return {name for name in found if name.startswith("socket:")}


@pytest.mark.parametrize(("hosts", "arrays"), [("abcd", 6), ("abab", 4), ("ab", 2), ("aaaa", 0)])
def test_a_large_allreduce_sends_the_least_and_nothing_within_a_host(on_hosts, hosts, arrays):
    values = np.ones((len(hosts), MIB), "f4")
    groups = regroup(on_hosts(hosts))
    sent = tcp_bytes_of(groups, lambda g: g.allreduce(values[g.rank], values[g.rank]))
    assert sent == pytest.approx(arrays * 4 * MIB, abs=MIB / 4)
    assert (values == len(hosts)).all()


def test_a_large_broadcast_spreads_the_sending(on_hosts):
    values = np.zeros((5, 4 * MIB + 1), "u1")
    values[3] = np.random.default_rng(0).integers(0, 256, values.shape[1])
    groups = regroup(on_hosts("abcde"))
    finish(group.broadcast(values[group.rank], 3) for group in groups)
    assert (values == values[3]).all()
    assert groups[3].bytes_sent < 2 * values[3].nbytes


def test_ipv6(on_hosts, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    monkeypatch.setenv("DANAUS_INTERFACE", "::1")
    groups = regroup(on_hosts("ab"))
    assert "[::1]:" in groups[0].address
    assert tcp_bytes_of(groups, Group.barrier)


def test_connections_outlast_an_abort_in_the_middle_of_a_frame(on_hosts):
    first, second = groups = regroup(on_hosts("ab"))
    finish(group.barrier() for group in groups)
    before = sockets()
    # More than any socket holds, so the sender stops wherever the kernel makes it.
    first.timeout = 0.5
    with pytest.raises(TimeoutError):
        first.send(np.zeros(128 * MIB, "u1"), 1).wait()
    with pytest.raises(AbortedError, match="member 0 abandoned"):
        second.recv(np.empty(128 * MIB, "u1"), 0).wait()
    first.timeout = PATIENCE
    regroup(groups, 2)
    values = np.ones((2, MIB), "f4")
    finish(group.allreduce(values[group.rank], values[group.rank]) for group in groups)
    assert (values == 2).all()
    assert sockets() <= before


def test_a_collective_may_overtake_a_message(on_hosts):
    first, second = regroup(on_hosts("ab"))
    sent, received = bytes(range(256)) * 1000, bytearray(256_000)
    finish([first.send(sent, 1), first.barrier(), second.barrier(), second.recv(received, 0)])
    assert received == sent


def test_a_member_with_another_key_gets_no_data(on_hosts, monkeypatch, tmp_path):
    groups = on_hosts("a")
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "other"))
    regroup(groups := groups + on_hosts("b"))
    for group in groups:
        with pytest.raises(PeerError, match="does not have our key"):
            group.allreduce(np.ones(8), np.empty(8)).wait()
        assert (group.bytes_received, group.cut_off) == (0, (1 - group.rank,))


def test_both_sides_say_that_a_member_listens_for_no_other_host(on_hosts, monkeypatch):
    (outward,) = on_hosts("a")
    monkeypatch.delenv("DANAUS_INTERFACE")
    (inward,) = on_hosts("b")
    addresses = [outward.address, inward.address]
    with pytest.raises(ValueError, match=r"member 0 is on another host.*DANAUS_INTERFACE"):
        inward.configure(1, addresses)
    outward.configure(1, addresses)
    with pytest.raises(PeerError, match=r"member 1 .* does not listen.*DANAUS_INTERFACE"):
        outward.barrier().wait()


def test_the_group_that_now_has_a_members_port_is_not_taken_for_it(on_hosts):
    first, second = on_hosts("ab")
    first.configure(1, [first.address, second.address.replace("group-", "group-0")])
    with pytest.raises(PeerError, match="another group has its port"):
        first.barrier().wait()
    assert first.cut_off == (1,)
    regroup([first, second], 2)
    assert first.cut_off == ()


@pytest.mark.parametrize("setting", ["0.5", "5s", "nan"])
def test_a_bad_link_timeout_is_refused(on_hosts, monkeypatch, setting):
    monkeypatch.setenv("DANAUS_LINK_TIMEOUT", setting)
    with pytest.raises(ValueError, match=f"DANAUS_LINK_TIMEOUT is '{setting}'"):
        on_hosts("a")
