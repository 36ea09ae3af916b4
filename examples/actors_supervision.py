"""A supervisor replaces a worker whose process is killed, and repeats the job that it lost."""

import os
import signal

from danaus.actor import Actor, MeshFailure, SupervisionError, endpoint, this_host, this_proc


class Worker(Actor):
    def __init__(self, doomed: bool) -> None:
        self.doomed = doomed

    @endpoint
    def square(self, number: int) -> int:
        if self.doomed and number == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return number * number


class Supervisor(Actor):
    def __init__(self) -> None:
        self.start_worker(doomed=True)

    def start_worker(self, doomed: bool) -> None:
        self.procs = this_host().spawn_procs()
        self.worker = self.procs.spawn("worker", Worker, doomed)

    def __supervise__(self, failure: MeshFailure) -> bool:
        print(failure.report())
        return True

    @endpoint
    async def square(self, number: int) -> int:
        try:
            return await self.worker.square.call_one(number)
        except SupervisionError:
            await self.procs.stop()
            self.start_worker(doomed=False)
            return await self.worker.square.call_one(number)


supervisor = this_proc().spawn("supervisor", Supervisor)
print([supervisor.square.call_one(number).get() for number in range(6)])
