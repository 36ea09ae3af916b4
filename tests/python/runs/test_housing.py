"""Which host a replica gets, with stand-ins for the hosts, the scheduler and the supervisors."""

import asyncio
from types import SimpleNamespace

import pytest

from danaus.replicas import fleet
from danaus.replicas.duties import Duties
from danaus.replicas.host import Host
from danaus.replicas.housing import Housing
from danaus.replicas.job import Failure, Job
from danaus.replicas.replica import Replica
from danaus.replicas.where import Where


class StandInHost(Host):
    async def open(self):
        self.survey = SimpleNamespace(name=self.address)
        self.gone = asyncio.get_running_loop().create_future()

    async def loss(self):
        return await self.gone

    def preemption(self):
        return asyncio.get_running_loop().create_future()

    async def answers(self):
        return True

    async def warm_up(self):
        self.is_warm = self.address.startswith("warm")

    def berth(self, slot):
        return self.address


class Run:
    """It is the record too."""

    def __init__(self, replicas, supply=None, hosts_per_replica=1):
        where = Where(on="slurm", hosts_per_replica=hosts_per_replica)
        job = Job("", None, replicas, 1, None, steps=10, where=where)
        self.notes, self.told = [], asyncio.Queue()
        self.duties = Duties(pytest.fail)
        self.fleet = fleet.Fleet(job, supply, self, self.duties)
        self.replicas = [Replica(job, number, "", None) for number in range(replicas)]
        for replica in self.replicas:
            replica.tell = lambda *words, n=replica.number: self.told.put_nowait((n, *words))
        self.housing = Housing(job, self.fleet, self.replicas, self, self.duties)

    def note(self, event, **fields):
        self.notes.append((event, fields.get("cause")))
        self.duties.announce_change()

    async def open(self, *addresses):
        await self.fleet.open(addresses)
        for replica in self.replicas:
            await self.place(replica.number)
            replica.state, replica.incarnation = "running", 1
        return self

    async def place(self, number):
        self.housing.place(self.replicas[number])
        return (await self.told.get())[2]

    async def lose(self, number):
        self.fleet.hosts_of(number)[0].gone.set_result("it is off")
        await self.duties.until(lambda: not self.fleet.hosts_of(number))


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(fleet, "Host", StandInHost)
    monkeypatch.setattr(fleet, "_RETRY_SECONDS", 0.001)


def test_a_warm_spare_is_taken_before_a_cold_one():
    async def scenario():
        run = await Run(1, SimpleNamespace(replace=lambda _: "new")).open("a", "cold", "warm")
        await run.lose(0)
        assert await run.place(0) == ["warm"]

    asyncio.run(scenario())


def test_a_scheduler_is_asked_again_after_an_outage():
    async def scenario():
        def replace(address):
            expected.append(run.fleet.expects_hosts())
            if len(expected) <= 4:
                raise OSError("it is down")
            return "new"

        expected = []
        run = await Run(1, SimpleNamespace(replace=replace)).open("a")
        await run.lose(0)
        assert await run.place(0) == ["new"]
        assert expected == [True, True, True, False, False]
        assert run.notes.count(("warning", "no host replaces a (a): it is down")) == 4

    asyncio.run(scenario())


def test_a_replica_that_spans_hosts_leaves_the_one_whose_rank_failed_and_then_the_other():
    async def scenario():
        run = await Run(1, hosts_per_replica=2).open("warm-1", "warm-2", "warm-3", "a", "b")
        (replica,) = run.replicas
        replica.failed(Failure("it crashed", rank=1))
        assert run.housing.move(replica) and await run.place(0) == ["warm-1", "warm-3"]
        assert run.housing.move(replica) and await run.place(0) == ["warm-3", "a"]
        assert not run.housing.move(replica)

    asyncio.run(scenario())


def test_a_dismissed_replica_that_has_become_the_last_holder_is_asked_to_save():
    async def scenario():
        run = await Run(2).open("a", "b")
        run.fleet.hosts_of(0)[0].leaving = True
        run.housing.evacuate(holders=[0, 1])
        assert run.told.get_nowait() == (0, "dismiss", 1, False)
        run.housing.evacuate(holders=[0])
        assert run.told.get_nowait() == (0, "ask_to_save", 1) and run.told.empty()

    asyncio.run(scenario())
