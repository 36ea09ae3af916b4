"""Distributed tensors and published weights cross hosts, and outlive the loss of one."""

import warnings

import torch

import danaus
from danaus.actor import Actor, attach_to_workers, endpoint
from danaus.supervisor import supervise
from danaus.weights import Catalog, Publisher, Subscriber
from test_workers import cluster, finish  # noqa: F401

WIDTH = 1024


def publishing(addresses, width):
    class Learner(Actor):
        def __init__(self, catalog):
            warnings.simplefilter("ignore")
            self.weights = {"weight": torch.zeros(width, width)}
            self.publisher = Publisher(catalog, self.weights)

        @endpoint
        def publish(self, version):
            self.weights["weight"].fill_(version)
            self.publisher.publish(version)

    def start(life):
        host = hosts.slice(hosts=life.incarnation - 1)
        return host.spawn_procs(preload=["danaus.weights"]).spawn("learner", Learner, catalog)

    hosts, catalog = attach_to_workers(workers=addresses), Catalog()
    learners = supervise("learners", start)
    model = torch.nn.Linear(width, width, bias=False)
    subscriber = Subscriber(catalog, model)
    for version in (1, 2):
        learners.call(lambda learner, v=version: learner.publish.call_one(v)).get()
        print(subscriber.load(version), model.weight.unique().tolist(), flush=True)
        input()
    print([death.life.incarnation for death in learners.deaths().get()])


def test_a_publisher_moves_when_its_host_is_lost(cluster):  # noqa: F811
    addresses = cluster.start_workers("tcp://0.0.0.0:7000")
    script = cluster.start(publishing, addresses=addresses, width=WIDTH)
    first, second = cluster.hosts
    assert script.stdout.readline() == "1 [1.0]\n"
    assert first.bytes_sent > 4 * WIDTH**2 > second.bytes_sent
    first.kill()
    print(file=script.stdin, flush=True)
    assert script.stdout.readline() == "2 [2.0]\n"
    assert second.bytes_sent > 4 * WIDTH**2
    assert finish(script) == "[1]\n"


def exchanging(addresses, width):
    danaus.actor.unhandled_fault_hook = lambda failure: None
    hosts = attach_to_workers(workers=addresses)
    procs = hosts.spawn_procs({"gpus": 2}, preload=["danaus.tensors"])
    with procs.activate():
        x = torch.ones(width, width) * procs.rank_tensor(["hosts", "gpus"])
    total = x.reduce(("hosts", "gpus"))
    moved = x.slice_mesh(hosts=0).to_mesh(procs.slice(hosts=1))
    print(total.mean().item(), danaus.inspect(moved.mean(), gpus=1).item(), flush=True)
    input()
    doomed = [danaus.fetch_shard(x.reduce("hosts")), danaus.fetch_shard(x, hosts=1)]
    print(*(type(fetch.exception()).__name__ for fetch in doomed))
    print(danaus.inspect(x.reduce("gpus").mean()).item())


def test_tensors_move_between_hosts_and_not_through_the_script(cluster):  # noqa: F811
    addresses = cluster.start_workers("tcp://0.0.0.0:7000")
    script = cluster.start(exchanging, addresses=addresses, width=WIDTH)
    assert script.stdout.readline() == "6.0 1.0\n"
    assert cluster.hosts[1].bytes_received > 3 * 4 * WIDTH**2
    assert cluster.home.bytes_received + cluster.home.bytes_sent < WIDTH**2
    cluster.hosts[1].kill()
    assert finish(script) == "RemoteException SupervisionError\n1.0\n"
