"""Workers pull jobs from a queue, whose concurrent endpoint lets many of them wait at once."""

import asyncio

from danaus.actor import Actor, concurrent_endpoint, endpoint, this_host, this_proc


class Jobs(Actor):
    def __init__(self) -> None:
        self.queue: asyncio.Queue[range | None] = asyncio.Queue()

    @endpoint
    async def put(self, job: range | None) -> None:
        self.queue.put_nowait(job)

    @concurrent_endpoint
    async def take(self) -> range | None:
        return await self.queue.get()


class PrimeCounter(Actor):
    @endpoint
    def drain(self, jobs: Jobs) -> int:
        primes = 0
        while (numbers := jobs.take.call_one().get()) is not None:
            primes += sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in numbers)
        return primes


async def main() -> None:
    jobs = this_proc().spawn("jobs", Jobs)
    async with this_host().spawn_procs({"workers": 3}) as procs:
        counts = procs.spawn("counters", PrimeCounter).drain.call(jobs)
        for start in range(0, 10_000, 500):
            jobs.put.broadcast(range(max(start, 2), start + 500))
        for _ in range(len(procs)):
            jobs.put.broadcast(None)
        print(sum((await counts).values()), "primes below 10,000")


asyncio.run(main())
