"""Runs in the Soft-RoCE guest. Each child counts as another host, and little may go over TCP."""

import multiprocessing
import os
import signal
from array import array
from contextlib import ExitStack, closing, contextmanager

from danaus import _heal, _link
from danaus._collective import Group
from danaus.errors import AbortedError, PeerError
from danaus.rdma import RDMABuffer, _probe

PATIENCE = 600
STATE = bytes(range(251)) * 20_000
FLOATS = 700_001


@contextmanager
def elsewhere(main):
    ours, theirs = multiprocessing.Pipe()
    if not (child := os.fork()):
        try:
            os.environ["DANAUS_HOST_ID"] = str(os.getpid())
            main(theirs)
            signal.pause()
        finally:
            os._exit(1)
    theirs.close()
    ours.kill = lambda: os.kill(child, signal.SIGKILL)
    try:
        yield ours
    finally:
        ours.kill()
        os.waitpid(child, 0)


@contextmanager
def not_over_tcp():
    before = sum(_link.traffic())
    yield
    assert sum(_link.traffic()) - before < 100_000


def buffers():
    def own(pipe):
        pipe.send(RDMABuffer(memoryview(bytearray(len(STATE)))))

    assert _probe.report()["nics"][0]["state"] == "works"
    with elsewhere(own) as owner, not_over_tcp():
        buffer, landing = owner.recv(), bytearray(len(STATE))
        buffer.write_from(memoryview(STATE), timeout=PATIENCE).get()
        buffer.read_into(memoryview(landing), timeout=PATIENCE).get()
        assert (buffer.backend, landing == STATE) == ("ibverbs", True)


def heal():
    def donate(pipe):
        outlet = _heal.Outlet()
        outlet.publish(1, [STATE])
        pipe.send(outlet.address)
        signal.pause()

    with ExitStack() as stack, not_over_tcp():
        donors = [stack.enter_context(elsewhere(donate)) for _ in range(2)]
        sources = [stack.enter_context(closing(_heal.Source(d.recv(), PATIENCE))) for d in donors]

        def fetch(check, rate=0):
            landing = bytearray(len(STATE))
            served = _heal.fetch(sources, 1, lambda _: [landing], check, rate)
            assert landing == STATE
            return served

        assert all(fetch(bool))
        assert [source.transport for source in sources] == ["ibverbs"] * 2
        fetch(lambda started: started and donors[0].kill(), rate=len(STATE))


def allreduce():
    def add(group, value):
        numbers = array("f", [value]) * FLOATS
        group.allreduce(numbers, numbers).wait()
        return numbers

    def take_part(pipe):
        group = Group(PATIENCE)
        pipe.send(group.address)
        for epoch in 1, 2:
            group.configure(epoch, pipe.recv())
            try:
                while True:
                    add(group, 2)
            except (AbortedError, PeerError):
                pass

    with ExitStack() as stack, not_over_tcp():
        survivor, victim = (stack.enter_context(elsewhere(take_part)) for _ in range(2))
        group = stack.enter_context(closing(Group(PATIENCE)))
        addresses = [group.address, survivor.recv(), victim.recv()]
        survivor.send(addresses)
        victim.send(addresses)
        group.configure(1, addresses)
        assert add(group, 1) == array("f", [5]) * FLOATS
        # The others are in the next one already, and cannot finish it without us.
        victim.kill()
        try:
            add(group, 1)
        except (AbortedError, PeerError):
            survivor.send(addresses[:2])
        else:
            raise AssertionError("a dead member took part")
        group.configure(2, addresses[:2])
        assert add(group, 1) == array("f", [3]) * FLOATS


if __name__ == "__main__":
    os.environ.update(DANAUS_INTERFACE="127.0.0.1", DANAUS_LINK_TIMEOUT=str(PATIENCE))
    _link.key_file()
    for scene in buffers, heal, allreduce:
        scene()
        print(scene.__name__, "passed", flush=True)
