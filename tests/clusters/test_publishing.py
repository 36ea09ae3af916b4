"""Weights cross hosts, and a supervised publisher whose host is lost goes on from another."""

import warnings

import torch

from danaus.actor import Actor, attach_to_workers, endpoint
from danaus.supervisor import supervise
from danaus.weights import Catalog, Publisher, Subscriber
from test_workers import cluster, finish  # noqa: F401

WIDTH = 1024


def program(addresses, width):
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
    script = cluster.start(program, addresses=addresses, width=WIDTH)
    first, second = cluster.hosts
    assert script.stdout.readline() == "1 [1.0]\n"
    assert first.bytes_sent > 4 * WIDTH**2 > second.bytes_sent
    first.kill()
    print(file=script.stdin, flush=True)
    assert script.stdout.readline() == "2 [2.0]\n"
    assert second.bytes_sent > 4 * WIDTH**2
    assert finish(script) == "[1]\n"
