"""Large buffers travel beside the pickle, and each receiver still has a copy of its own."""

import os
import sys

import numpy as np
import pytest

from contract.helpers import Worker
from danaus.actor import Actor, ActorError, Channel, _pickling, endpoint, send, this_proc

LARGE = 1 << 20


@pytest.fixture(scope="module")
def worker(proc):
    return proc.spawn("worker", Worker)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(LARGE),
        np.arange(LARGE).reshape(1024, -1).T,
        np.arange(LARGE)[::3],
        np.arange(7),
        np.zeros((0, 3)),
    ],
    ids=["contiguous", "fortran", "strided", "small", "empty"],
)
def test_arrays_come_back_equal_and_writable(worker, array):
    back = worker.run.call_one(lambda value: value, array).get()
    np.testing.assert_array_equal(back, array)
    assert back.flags.writeable and back.flags.aligned


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_large_bytes_keep_their_type(worker, kind):
    data = kind(range(256)) * 4096
    for value in (data, (data, 1), [data], {"key": data}):
        back = worker.run.call_one(lambda value: value, value).get()
        assert back == value and repr(back)[:40] == repr(value)[:40]


def test_a_kept_array_is_changed_by_no_sender_receiver_or_later_message(procs):
    workers = procs.spawn("keepers", Worker)
    array = np.zeros(LARGE, np.uint8)
    for value in range(5):
        array[:] = value
        workers.keep.broadcast(array)
        workers.slice(rows=0, gpus=0).run.call_one(lambda mine: mine.fill(99), array).get()
        workers.run.call(lambda mine: mine.fill(77), array).get()
    for kept in workers.recall.call().get().values():
        assert [set(each[::4096]) for each in kept] == [{value} for value in range(5)]


class Forker(Actor):
    @endpoint
    def fork(self, array):
        """The child reads its array when it is released, and exits with the largest value."""
        array[0] = 2
        held, self.release = os.pipe()
        self.child = os.fork()
        if self.child == 0:
            os.read(held, 1)
            os._exit(int(array.max()))
        array[1] = 3

    @endpoint
    def join(self, _another_array):
        os.write(self.release, b"x")
        return os.waitstatus_to_exitcode(os.waitpid(self.child, 0)[1])

    @endpoint
    def let_a_child_write(self, array):
        child = os.fork()
        if child == 0:
            array.fill(9)
            os._exit(0)
        os.waitpid(child, 0)
        return int(array.max())


@pytest.mark.parametrize("gpus", [0, slice(None)], ids=["alone", "shared"])
def test_a_forked_child_has_its_own_copy_of_a_received_array(procs, gpus):
    forkers = procs.slice(rows=0, gpus=gpus).spawn("forkers", Forker)
    ones = np.ones(LARGE, np.uint8)
    assert set(forkers.let_a_child_write.call(ones).get().values()) == {1}
    forkers.fork.call(ones).get()
    # After this the sender has been given back all that it will be.
    forkers.let_a_child_write.call(ones[:1]).get()
    assert set(forkers.join.call(ones * 4).get().values()) == {2}


def test_a_value_that_contains_itself_arrives(worker):
    loop = [1]
    loop.append(loop)
    assert worker.run.call_one(lambda value: value[1] is value, loop).get()


def test_a_future_or_a_receiver_in_the_wrong_place_is_named(worker):
    with pytest.raises(TypeError, match="a Future cannot travel"):
        worker.keep.call_one(worker.rank.call_one())
    with pytest.raises(TypeError, match="must be a Port"):
        send(worker.rank, (), {}, port=Channel.open()[1])


def test_tensors_keep_their_layout_and_can_be_resized():
    import torch

    worker = this_proc().spawn("worker", Worker)
    tensors = [
        torch.arange(LARGE, dtype=torch.float32).reshape(1024, -1).T[1:],
        torch.ones(3, dtype=torch.bfloat16, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(4).to(torch.float8_e4m3fn),
        torch.empty(0, 2),
    ]
    for sent, back in zip(tensors, worker.run.call_one(list, tensors).get(), strict=True):
        assert torch.equal(sent.float(), back.float())
        for describe in (type, torch.Tensor.stride, lambda t: (t.dtype, t.requires_grad)):
            assert describe(back) == describe(sent)
        back.untyped_storage().resize_(0)
    worker.stop().get()


def test_calls_keep_no_reference_to_their_arguments(worker):
    values = [np.arange(LARGE), bytes(LARGE), ["plain"]]
    before = [sys.getrefcount(value) for value in values]
    for index in range(30):
        worker.run.call_one(len, values[index % 3]).get()
    assert [sys.getrefcount(value) for value in values] == before


def test_code_from_another_python_is_refused_and_an_imported_function_is_not(worker, monkeypatch):
    worker.rank.call_one().get()
    monkeypatch.setattr(_pickling, "_PYTHON", "3.99")
    with pytest.raises(ActorError, match=r"from Python 3\.99 cannot run on Python 3\.\d+ \("):
        worker.run.call_one(lambda: None).get()
    assert worker.run.call_one(os.path.basename, "a/b").get() == "b"
