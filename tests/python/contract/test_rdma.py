import gc
import pickle
import weakref

import pytest
import torch

from contract.helpers import Worker
from contract.marks import danaus_only
from contract.subject import ON_MONARCH
from danaus import rdma
from danaus.actor import Actor, endpoint
from danaus.config import configured
from danaus.rdma import RDMAAction, RDMABuffer
from waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::danaus.rdma.RDMATcpFallbackWarning")


class Owner(Actor):
    def __init__(self, content):
        self.data = bytearray(content)
        self.handle = RDMABuffer(memoryview(self.data))

    @endpoint
    def buffer(self):
        return self.handle

    @endpoint
    def content(self):
        return bytes(self.data)

    @endpoint
    def change(self, content):
        self.data[:] = content

    @endpoint
    def hold(self, journal, gate):
        journal.write("busy")
        gate.wait()


class Reader(Actor):
    @endpoint
    async def read(self, buffer):
        data = bytearray(buffer.size())
        await buffer.read_into(memoryview(data))
        return bytes(data)

    @endpoint
    async def fill(self, buffer, content):
        await buffer.write_from(memoryview(bytearray(content)))

    @endpoint
    async def lend(self, content):
        return RDMABuffer(memoryview(bytearray(content)))

    @endpoint
    async def drop(self, buffer):
        await buffer.drop()


@pytest.fixture(scope="module")
def reader(procs):
    return procs.slice(rows=1, gpus=1).spawn("reader", Reader)


@pytest.fixture
def owner(proc, request):
    return proc.spawn(request.node.name[:40], Owner, b"abcdef")


def read(buffer, size=None):
    data = bytearray(b"." * (size or buffer.size()))
    assert buffer.read_into(memoryview(data)).get() is None
    return bytes(data)


def test_a_read_fills_the_front_with_the_memory_as_it_is_now(owner, reader):
    buffer = owner.buffer.call_one().get()
    assert read(buffer, 8) == b"abcdef.."
    owner.change.call_one(b"ABCDEF").get()
    assert reader.read.call_one(buffer).get() == b"ABCDEF"


def test_a_write_fills_the_front(owner, reader):
    reader.fill.call_one(owner.buffer.call_one().get(), b"xy").get()
    assert owner.content.call_one().get() == b"xycdef"


def test_transfers_go_on_while_the_owner_is_busy(owner, journal, gate):
    buffer = owner.buffer.call_one().get()
    held = owner.hold.call_one(journal, gate)
    journal.wait_for("busy")
    buffer.write_from(memoryview(bytearray(b"x"))).get()
    assert read(buffer) == b"xbcdef"
    gate.open()
    held.get()


def test_a_view_of_a_tensor_is_its_bytes_and_no_others(reader):
    whole = torch.arange(8, dtype=torch.bfloat16)
    buffer = RDMABuffer(whole[2:5])
    assert buffer.size() == 6
    landing = torch.zeros(4, dtype=torch.int16)
    buffer.read_into(landing).get()
    assert landing.view(torch.bfloat16).tolist() == [2, 3, 4, 0]
    reader.fill.call_one(buffer, bytes(6)).get()
    assert whole.tolist() == [0, 1, 0, 0, 0, 5, 6, 7]


def test_the_handle_is_small_and_describes_the_buffer(owner):
    assert len(pickle.dumps(RDMABuffer(torch.zeros(1 << 20)))) < 4096
    buffer = owner.buffer.call_one().get()
    assert ("rdma_manager" if ON_MONARCH else "test_the_handle") in buffer.owner
    assert buffer.backend == rdma.get_rdma_backend()


@pytest.mark.parametrize(
    "bad",
    [torch.zeros(2, 2), torch.zeros(8)[::2], torch.zeros(0), memoryview(bytearray(8))[::2]],
    ids=["matrix", "strided", "empty", "strided memoryview"],
)
def test_memory_of_other_shapes_is_refused(bad):
    with pytest.raises(ValueError):
        RDMABuffer(bad)
    with pytest.raises(ValueError):
        RDMABuffer(torch.zeros(1)).read_into(bad)


@danaus_only("raises other errors")
def test_what_is_not_plain_memory_is_refused():
    with pytest.raises(TypeError, match="not list"):
        RDMABuffer([1.0])
    for bad in torch.zeros(3, device="meta"), torch.ones(3).to_sparse(), torch.tensor(1):
        with pytest.raises(ValueError):
            RDMABuffer(bad)
    with pytest.raises(ValueError, match="read-only"):
        RDMABuffer(torch.zeros(1)).read_into(memoryview(bytes(4)))
    with pytest.raises(ValueError, match="read-only"):
        RDMABuffer(memoryview(bytes(4))).write_from(torch.ones(1)).get()


def test_sizes_are_checked_at_once():
    buffer, small, large = RDMABuffer(torch.zeros(2)), torch.zeros(1), torch.zeros(3)
    for attempt in (
        lambda: buffer.read_into(small),
        lambda: buffer.write_from(large),
        lambda: RDMAAction().read_remote(small, buffer),
        lambda: RDMAAction().write_remote(buffer, large),
    ):
        with pytest.raises(ValueError):
            attempt()


def test_a_buffer_keeps_its_memory_alive(reader):
    buffer = reader.lend.call_one(b"kept").get()
    assert read(buffer) == b"kept"


@danaus_only("keeps the memory")
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_drop_through_any_copy_lets_go_of_the_memory(reader, elsewhere):
    array = torch.zeros(4).numpy()
    buffer, alive = RDMABuffer(memoryview(array)), weakref.ref(array)
    del array
    gc.collect()
    assert reader.read.call_one(buffer).get() == bytes(16)
    assert alive() is not None
    (reader.drop.call_one(buffer) if elsewhere else buffer.drop()).get()
    wait_until(lambda: alive() is None, "the memory to be freed")
    buffer.drop().get()


def test_a_dropped_buffer_fails_through_every_copy(owner, reader):
    buffer = owner.buffer.call_one().get()
    reader.drop.call_one(buffer).get()
    with pytest.raises(Exception, match=r"dropped|not found"):
        read(buffer)


def test_a_batch_runs_all_its_transfers_each_time(owner):
    remote, target = owner.buffer.call_one().get(), torch.zeros(2)
    landing, source = bytearray(6), torch.ones(2)
    action = RDMAAction()
    assert action.submit().get() is None
    assert action.read_remote(memoryview(landing), remote) is action
    assert action.write_remote(RDMABuffer(target), source) is action
    for content in b"abcdef", b"ABCDEF":
        owner.change.call_one(content).get()
        source += 1
        action.submit().get()
        assert (landing, target.tolist()) == (content, source.tolist())
    remote.drop().get()
    with pytest.raises(Exception, match=r"dropped|not found"):
        action.submit().get()


def test_atomics_are_not_offered():
    buffer, one = RDMABuffer(torch.zeros(2)), torch.zeros(2)
    with pytest.raises(NotImplementedError):
        RDMAAction().fetch_add(buffer, one, 1)
    with pytest.raises(NotImplementedError):
        RDMAAction().compare_and_swap(buffer, one, 0, 1)


def test_one_readers_exit_does_not_spoil_the_buffer(owner, new_procs):
    buffer = owner.buffer.call_one().get()
    for _ in range(2):
        procs = new_procs()
        assert procs.spawn("reader", Reader).read.call_one(buffer).get() == b"abcdef"
        procs.stop().get()


@danaus_only("reads these settings once")
def test_the_settings_choose_the_backend(new_procs):
    with pytest.warns(DeprecationWarning):
        assert rdma.is_rdma_available() is rdma.is_ibverbs_available()
    with configured(rdma_disable_ibverbs=True):
        worker = new_procs().spawn("worker", Worker)
        assert worker.run.call_one(rdma.get_rdma_backend).get() == "tcp"
        with configured(rdma_allow_tcp_fallback=False):
            assert rdma.get_rdma_backend() == "none"
            with pytest.raises(RuntimeError, match="rdma_allow_tcp_fallback"):
                RDMABuffer(torch.zeros(1))
