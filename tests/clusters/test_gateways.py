"""Messages between hosts whose network fails for a while, or in part (M1)."""

import itertools

from by_hand import Workers
from contract.helpers import Worker
from danaus import configure
from danaus.actor import Channel, attach_to_workers
from danaus.actor._process import process
from network import network_or_skip
from scripted import Cluster, finish
from waiting import PATIENCE, wait_until


def test_nothing_is_lost_or_repeated_through_resets_partitions_and_loss(tmp_path):
    def program(addresses):
        configure(mesh_orphan_timeout=f"{4 * PATIENCE}s")
        actors = attach_to_workers(workers=addresses).spawn_procs().spawn("actors", Worker)
        first, second = actors.slice(hosts=0), actors.slice(hosts=1)
        port, receiver = Channel.open()
        numbers = itertools.count()

        def pass_on(number, padding):
            second.run.broadcast(lambda padding: port.send((number, padding)), padding)

        while input():
            sent = list(itertools.islice(numbers, 40))
            for number in sent:
                first.run.broadcast(pass_on, number, bytes(number if number % 16 else 300_000))
            print("sent", flush=True)
            assert [receiver.recv().get()[0] for _ in sent] == sent
            print(process().node.traffic()["connections"], flush=True)

    with network_or_skip(3) as network, Workers(tmp_path) as workers:
        cluster = Cluster(network, workers, tmp_path)
        home, first, second = network.hosts
        script = cluster.start(program, addresses=cluster.start_workers("tcp://0.0.0.0:0"))

        def go_round(until_mended=None):
            """Gives how many connections the script has had. Its mail meets the fault."""
            before = until_mended.bytes_sent if until_mended else 0
            print("go", file=script.stdin, flush=True)
            assert script.stdout.readline() == "sent\n"
            if until_mended:
                wait_until(lambda: until_mended.bytes_sent > before + 1000)
                network.heal()
            return int(script.stdout.readline())

        at_first = go_round()
        network.reset_connections(first)
        assert go_round(until_mended=home) > at_first
        network.partition([second], [home], one_way=True)
        go_round(until_mended=second)
        network.partition([first], [second])
        go_round(until_mended=first)
        network.lose(0.02)
        go_round()
        finish(script)


def test_casts_keep_their_order_when_the_workers_cannot_reach_each_other(tmp_path):
    def program(addresses):
        patience = f"{4 * PATIENCE}s"
        configure(mesh_orphan_timeout=patience, message_delivery_timeout=patience)
        actors = attach_to_workers(workers=addresses).spawn_procs().spawn("actors", Worker)
        actors.rank.call().get()
        actors.keep.broadcast("cast")
        actors.slice(hosts=slice(1, None)).keep.broadcast("slice")
        actors.slice(hosts=0).keep.broadcast("direct")
        actors.keep.broadcast("cast again")
        first, *others = actors.recall.call().get().values()
        assert first == ["cast", "direct", "cast again"]
        assert others == [["cast", "slice", "cast again"]] * len(others)

    # More than eight hosts make a tree.
    with network_or_skip(11) as network, Workers(tmp_path) as workers:
        cluster = Cluster(network, workers, tmp_path)
        network.partition(cluster.hosts, cluster.hosts)
        finish(cluster.start(program, addresses=cluster.start_workers("tcp://0.0.0.0:0")))
