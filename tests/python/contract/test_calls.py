"""Adverbs and channels."""

import threading

import pytest

from contract.helpers import Worker, fail
from danaus.actor import (
    Accumulator,
    ActorError,
    Channel,
    Endpoint,
    Port,
    PortReceiver,
    as_endpoint,
    current_rank,
    send,
)


class Plain(Worker):
    def undecorated(self, value):
        return value

    def undecorated_with_port(self, port):
        port.send("by port")


@pytest.fixture
def workers(procs):
    return procs.spawn("workers", Plain)


def own_rank():
    return current_rank().rank


@pytest.mark.parametrize("adverb", ["call", "choose", "broadcast", "stream"])
def test_arguments_are_checked_in_the_caller(workers, adverb):
    for args, kwargs in [((), {}), ((1, 2), {}), ((1,), {"other": 2}), ((1,), {"value": 2})]:
        with pytest.raises(TypeError):
            getattr(workers.keep, adverb)(*args, **kwargs)


def test_constructor_arguments_are_checked_in_the_caller(procs):
    with pytest.raises(TypeError):
        procs.spawn("workers", Worker, "unexpected")


def test_only_endpoints_can_be_called(workers):
    with pytest.raises(RuntimeError):
        workers.undecorated(1)
    with pytest.raises(AttributeError):
        workers.absent  # noqa: B018


def test_call_has_the_shape_of_the_mesh_called(workers):
    pids = workers.pid.call().get()
    assert pids.sizes == {"rows": 2, "gpus": 2}
    assert len(set(pids.values())) == 4
    assert list(workers.slice(gpus=1).pid.call().get()) == list(pids.slice(gpus=1))


def test_call_waits_for_all_and_raises_the_error_of_the_lowest_rank(workers, gate, journal):
    def work():
        if own_rank() == 1:
            gate.wait()
        journal.write(own_rank())
        if own_rank() in (1, 3):
            raise KeyError(own_rank())

    future = workers.run.call(work)
    journal.wait_for("3")
    with pytest.raises(TimeoutError):
        future.get(timeout=0.1)
    gate.open()
    assert future.exception().exception.args == (1,)


def test_call_one_needs_exactly_one_member(workers):
    with pytest.raises(ValueError):
        workers.slice(rows=0).pid.call_one()
    assert workers.slice(rows=1, gpus=slice(0, 1)).run.call_one(int, "7").get() == 7


def test_choose_picks_one_member_each_time_and_all_in_the_end(workers):
    # The chance of missing a member is below 10 ** -24.
    for number in range(200):
        assert workers.keep.choose(number).get() is None
    kept = workers.recall.call().get().values()
    assert all(kept)
    assert sorted(number for numbers in kept for number in numbers) == list(range(200))


def test_broadcast_returns_nothing_and_reaches_all(workers):
    assert workers.keep.broadcast("all") is None
    assert workers.recall.call().get().values() == [["all"]] * 4


def test_stream_sends_at_once_and_yields_in_arrival_order(workers, gate, journal):
    def work():
        journal.write(own_rank())
        if own_rank() == 0:
            gate.wait()
        return own_rank()

    stream = workers.run.stream(work)
    journal.wait_for("0")
    assert {next(stream).get() for _ in range(3)} == {1, 2, 3}
    gate.open()
    assert [future.get() for future in stream] == [0]


def test_send_delivers_each_reply_or_error_to_the_port(workers):
    port, receiver = Channel.open()
    assert send(workers.run, (lambda: 6 // own_rank(),), {}, port) is None
    futures = [receiver.recv() for _ in range(4)]
    assert sorted(future.get() for future in futures if not future.exception()) == [2, 3, 6]


def test_send_without_a_port_to_all_or_to_one(workers):
    send(workers.keep, (), {"value": "all"})
    send(workers.keep, ("one",), {}, selection="choose")
    assert sorted(workers.recall.call().get().values()) == [["all"]] * 3 + [["all", "one"]]


def test_as_endpoint(workers):
    assert as_endpoint(workers.undecorated).choose(7).get() == 7
    with_port = as_endpoint(workers.undecorated_with_port, explicit_response_port=True)
    assert with_port.choose().get() == "by port"
    with pytest.raises(ValueError):
        as_endpoint(workers.keep)


def test_an_accumulator_can_be_reused(workers):
    total = Accumulator(workers.run, 100, lambda so_far, reply: so_far + reply)
    assert total.accumulate(own_rank).get() == 106
    assert total.accumulate(int, "1").get() == 104


def test_the_types_take_subscripts_and_a_once_port_carries_one_message():
    assert None not in (Port[int], PortReceiver[int], Endpoint[[int], int])
    port, receiver = Channel[int].open(once=True)
    port.send(7)
    with pytest.raises(RuntimeError):
        port.send(8)
    assert receiver.recv().get() == 7


def test_a_channel_keeps_each_senders_order(workers):
    port, receiver = Channel.open()

    def count(port):
        rank = own_rank()
        threading.Thread(target=lambda: [port.send((rank, n)) for n in range(50)]).start()

    workers.run.call(count, port).get()
    messages = [receiver.recv().get() for _ in range(200)]
    for rank in range(4):
        assert [n for sender, n in messages if sender == rank] == list(range(50))


def test_an_actor_may_open_a_channel(proc):
    def relay(outer):
        port, receiver = Channel.open()
        outer.send(port)
        return receiver.recv().get()

    outer, receiver = Channel.open()
    result = proc.spawn("relay", Worker).run.call_one(relay, outer)
    receiver.recv().get().send("inward")
    assert result.get() == "inward"


def test_a_port_carries_exceptions_among_values():
    port, receiver = Channel.open()
    port.exception(KeyError("sent"))
    port.send("after")
    with pytest.raises(KeyError, match="sent"):
        receiver.recv().get()
    assert receiver.recv().get() == "after"


def test_a_ranked_receiver_gives_the_rank_of_each_reply(workers):
    port, receiver = Channel.open()
    for ranked_port, ranked in (Channel.open_ranked(), (port, receiver.ranked())):
        send(workers.slice(rows=1).rank, (), {}, ranked_port)
        assert sorted(ranked.recv().get() for _ in range(2)) == [(0, 0), (1, 1)]


def test_a_ranked_receiver_refuses_a_message_with_no_rank():
    port, receiver = Channel.open_ranked()
    port.send("plain")
    with pytest.raises(ValueError):
        receiver.recv().get()


def test_an_actor_error_holds_the_original_and_its_whole_story(proc):
    def explode():
        try:
            {}["the context"]
        except KeyError as cause:
            raise LookupError("the error") from cause

    worker = proc.spawn("exploding", Worker)
    with pytest.raises(ActorError) as caught:
        worker.run.call_one(explode).get()
    assert type(caught.value.exception) is LookupError
    assert not isinstance(caught.value, LookupError)
    for part in ("exploding", "run", "in explode", "the context", "direct cause", "the error"):
        assert part in str(caught.value)
    assert worker.run.call_one(int).get() == 0


def test_actor_errors_nest_across_hops(proc):
    inner, outer = proc.spawn("inner", Worker), proc.spawn("outer", Worker)
    error = outer.run.call_one(lambda: inner.run.call_one(fail, KeyError("deep")).get()).exception()
    assert isinstance(error.exception, ActorError)
    assert type(error.exception.exception) is KeyError
    assert all(part in str(error) for part in ("outer", "inner", "deep"))


def test_an_actor_error_can_be_made_by_hand():
    error = ActorError(KeyError("cause"), message="Something broke.")
    assert "Something broke." in str(error)
    assert "cause" in str(error)
