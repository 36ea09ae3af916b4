"""Every queue has a bound (M3)."""

import threading

import numpy as np
import psutil
import pytest

import danaus
from contract.helpers import Worker
from danaus.actor import Actor, ActorError, Channel, endpoint
from danaus.errors import FullError, TooBigError

KIB = 1 << 10
MIB = 1 << 20


@pytest.fixture
def configure():
    with danaus.configured():
        yield danaus.configure


def fill(send):
    """Sends until there is no room, and returns how many were taken."""
    for count in range(1000):
        try:
            send(bytes(16 * KIB))
        except FullError:
            return count
    raise AssertionError("the mailbox has no bound")


def test_a_full_mailbox_fails_clearly_and_loses_nothing_that_it_took(proc, configure, gate):
    worker = proc.spawn("worker", Worker)
    port, busy = Channel.open()
    worker.run.broadcast(lambda: (port.send(None), gate.wait()))
    busy.recv().get()
    configure(mailbox_bytes=256 * KIB, message_delivery_timeout="50ms")
    other = proc.spawn("other", Worker)
    taken = fill(worker.keep.broadcast)
    assert 1 <= taken <= 17
    assert other.rank.call_one().get() == 0
    with pytest.raises(FullError, match=r"worker\.keep\(\).*mailbox is full.*mailbox_bytes"):
        worker.keep.call_one(bytes(16 * KIB))
    gate.open()
    configure(message_delivery_timeout="5m")
    assert len(worker.recall.call_one().get()) == taken


def test_a_sender_that_is_ahead_waits_and_keeps_its_order(proc, configure):
    configure(mailbox_bytes=64 * KIB, message_delivery_timeout="5m")
    worker = proc.spawn("worker", Worker)
    for index in range(500):
        worker.keep.broadcast((index, bytes(8 * KIB)))
    assert [index for index, _ in worker.recall.call_one().get()] == list(range(500))


def test_a_channel_that_nobody_reads_is_bounded(configure):
    configure(mailbox_bytes=256 * KIB, message_delivery_timeout="50ms")
    port, _receiver = Channel.open()
    assert fill(port.send) <= 17


class Flooder(Actor):
    @endpoint
    def flood(self, other, journal, name):
        danaus.configure(message_delivery_timeout="50ms")
        journal.write(name)
        journal.wait_for("a")
        journal.wait_for("b")
        taken = fill(other.take.broadcast)
        journal.write(f"{name} is full")
        journal.wait_for("a is full")
        journal.wait_for("b is full")
        return taken

    @endpoint
    def take(self, data):
        pass

    def _handle_undeliverable_message(self, message):
        """The test may end before the flood has drained."""
        return True


def test_two_actors_that_flood_each_other_do_not_deadlock(new_procs, configure, journal):
    configure(mailbox_bytes=256 * KIB)
    pair = new_procs({"side": 2}).spawn("pair", Flooder)
    a, b = pair.slice(side=0), pair.slice(side=1)
    floods = [a.flood.call_one(b, journal, "a"), b.flood.call_one(a, journal, "b")]
    assert all(1 <= flood.get() <= 17 for flood in floods)
    pair.take.call(b"").get()


def test_a_message_past_the_limit_is_refused_at_once(new_procs, configure):
    configure(codec_max_frame_length=MIB)
    worker = new_procs().spawn("worker", Worker)
    with pytest.raises(TooBigError, match=rf"worker\.keep\(\).*{MIB}.*codec_max_frame_length"):
        worker.keep.call_one(bytes(2 * MIB))
    with pytest.raises(ActorError, match="TooBigError"):
        worker.run.call_one(bytes, 2 * MIB).get()
    assert worker.recall.call_one().get() == []


def test_a_setting_holds_from_the_start_of_its_block_to_the_end(proc):
    worker = proc.spawn("worker", Worker)
    with danaus.configured(codec_max_frame_length=MIB), pytest.raises(TooBigError):
        worker.keep.broadcast(bytes(2 * MIB))
    assert worker.run.call_one(len, bytes(2 * MIB)).get() == 2 * MIB


class Sink(Actor):
    @endpoint
    def last(self, array):
        return int(array[-1])


@pytest.mark.slow
def test_big_messages_are_not_mistaken_for_death(new_procs, configure):
    procs = new_procs({"gpus": 4})
    sinks, bystanders = procs.spawn("sinks", Sink), procs.spawn("bystanders", Worker)
    processes = [psutil.Process(pid) for pid in [*procs.pids.get(), None]]
    done, peaks = threading.Event(), []

    def watch():
        while not done.wait(0.2):
            bystanders.rank.call().get()
            peaks.append(sum(process.memory_full_info().pss for process in processes))

    before = sum(process.memory_full_info().pss for process in processes)
    watcher = threading.Thread(target=watch)
    watcher.start()
    array, calls = np.ones(256 * MIB, np.uint8), []
    try:
        for index in range(25):
            array[-1] = index
            calls.append(sinks.last.call(array))
        assert [call.get().values() for call in calls] == [[index] * 4 for index in range(25)]
    finally:
        done.set()
        watcher.join()
    # All of them at once would be 100 copies.
    assert max(peaks, default=before) - before < 16 * array.nbytes
