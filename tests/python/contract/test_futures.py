import asyncio
import math
import os
import signal
import threading
import warnings

import pytest

from contract.helpers import Worker, fail
from contract.marks import danaus_only
from contract.programs import run_program
from danaus.actor import ActorError, Channel, Future


@pytest.fixture
def worker(proc):
    return proc.spawn("worker", Worker)


async def awaited(future):
    return await future


def test_only_the_runtime_makes_futures():
    assert Future[int] is not None
    with pytest.raises(TypeError):
        Future()


def test_a_result_can_be_read_again_by_any_means(worker):
    future = worker.run.call_one(int, "7")
    assert asyncio.run(awaited(future)) == asyncio.run(awaited(future)) == 7
    assert future.get() == future.result() == 7
    assert future.exception() is None


def test_an_error_can_be_read_again_by_any_means(worker):
    future = worker.run.call_one(fail, KeyError("lost"))
    for read in (future.get, future.result, lambda: asyncio.run(awaited(future))):
        with pytest.raises(ActorError, match="lost"):
            read()
    assert isinstance(future.exception(), ActorError)


def test_a_timeout_cancels_nothing(worker, gate):
    future = worker.run.call_one(lambda: gate.wait() or "done")
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError):
            future.get(timeout=timeout)
    gate.open()
    assert future.get() == "done"


@pytest.mark.parametrize("timeout", [-1, math.inf, math.nan])
def test_bad_timeouts(worker, timeout):
    with pytest.raises(ValueError):
        worker.pid.call_one().get(timeout=timeout)


def test_get_under_a_running_loop_works_and_warns(worker):
    async def main():
        with pytest.warns(UserWarning):
            return worker.run.call_one(int).get()

    assert asyncio.run(main()) == 0


def test_get_without_a_loop_does_not_warn(worker):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert worker.run.call_one(int).get() == 0


@danaus_only("lets only one thread wait")
def test_several_threads_may_wait_for_one_future(worker, gate):
    future, results = worker.run.call_one(lambda: gate.wait() or 7), []
    threads = [threading.Thread(target=lambda: results.append(future.get())) for _ in range(3)]
    for thread in threads:
        thread.start()
    gate.open()
    for thread in threads:
        thread.join()
    assert results == [7, 7, 7]


def test_ctrl_c_interrupts_get(tmp_path):
    def program():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        _, receiver = Channel.open()
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            receiver.recv().get()
        except KeyboardInterrupt:
            print("interrupted")

    assert run_program(program, tmp_path).stdout == "interrupted\n"


def test_gather_takes_futures(worker):
    async def main():
        return await asyncio.gather(*(worker.run.call_one(abs, -n) for n in range(3)))

    assert asyncio.run(main()) == [0, 1, 2]


def test_cancelling_a_waiter_leaves_the_future_usable(worker, gate):
    async def main():
        future = worker.run.call_one(lambda: gate.wait() or "done")
        other = asyncio.create_task(awaited(future))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        gate.open()
        return await other, await future

    assert asyncio.run(main()) == ("done", "done")


def test_as_asyncio_gives_a_new_future_of_the_running_loop(worker):
    future = worker.run.call_one(int)

    async def main():
        first, second = future.as_asyncio(), future.as_asyncio()
        assert isinstance(first, asyncio.Future)
        assert first is not second
        first.cancel()
        return await second

    with pytest.raises(RuntimeError):
        future.as_asyncio()
    assert asyncio.run(main()) == 0


def test_a_message_leaves_though_nobody_reads_its_future(worker, journal):
    worker.run.call_one(journal.write, "handled")
    journal.wait_for("handled")


def test_a_recv_that_nobody_reads_swallows_nothing():
    port, receiver = Channel.open()
    receiver.recv()
    port.send("first")
    assert receiver.recv().get() == "first"
