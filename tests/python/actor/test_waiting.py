"""Futures wake their waiters on any loop, and an actor's loop is a whole asyncio loop."""

import asyncio
import threading
import time

import pytest

from contract.helpers import Worker
from danaus.actor import Actor, Channel, endpoint, returns_future
from waiting import PATIENCE


@pytest.fixture(scope="module")
def worker(proc):
    return proc.spawn("worker", Worker)


class Waiter(Actor):
    @endpoint
    async def wait_beside_a_thread(self, worker, gate):
        """The thread's loop must be woken although this one, which also waits, is blocked."""
        future, results = worker.run.call_one(gate.wait), []
        started = threading.Event()

        async def wait_elsewhere():
            task = future.as_asyncio()
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            started.set()
            results.append(await task)

        thread = threading.Thread(target=asyncio.run, args=(wait_elsewhere(),))
        thread.start()
        started.wait()
        mine = future.as_asyncio()
        for _ in range(3):
            await asyncio.sleep(0)
        gate.open()
        thread.join()
        return [*results, await mine]

    @endpoint
    async def echo_through_a_socket(self):
        async def echo(reader, writer):
            writer.write(await reader.readline())
            writer.close()

        async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(await asyncio.to_thread(bytes, b"hello\n"))
            line = await reader.readline()
            writer.close()
            return line


def test_one_future_wakes_waiters_on_two_loops(proc, worker, gate):
    waiter = proc.spawn("waiter", Waiter)
    assert waiter.wait_beside_a_thread.call_one(worker, gate).get() == [None, None]


def test_an_actors_loop_serves_sockets_and_threads(proc):
    assert proc.spawn("waiter", Waiter).echo_through_a_socket.call_one().get() == b"hello\n"


def test_a_task_whose_futures_are_always_ready_lets_timers_fire():
    port, receiver = Channel.open()

    async def poll():
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            port.send(None)
            await receiver.recv()

    async def interrupt():
        async with asyncio.timeout(0.01):
            await poll()

    with pytest.raises(TimeoutError):
        asyncio.run(interrupt())


def test_concurrent_receivers_share_a_channel_without_loss(worker):
    port, receiver = Channel.open()

    async def receive_all():
        waiting = asyncio.gather(*(receiver.recv() for _ in range(100)))
        worker.run.broadcast(lambda: [port.send(index) for index in range(100)])
        return await waiting

    assert sorted(asyncio.run(receive_all())) == list(range(100))


@pytest.mark.parametrize("awaited", [False, True])
def test_returns_future_runs_its_body_once_when_first_read(worker, awaited):
    runs = []

    @returns_future
    async def double(value):
        runs.append(value)
        return 2 * await worker.run.call_one(int, value)

    async def wait(future):
        return await future

    good, bad = double("4"), double("four")
    assert runs == []
    assert (asyncio.run(wait(good)) if awaited else good.get()) == 8 == good.get()
    assert "four" in str(bad.exception())
    assert runs == ["4", "four"]
