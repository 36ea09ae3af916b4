"""State dicts through the checkpoint transports."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
import torch

from danaus import _heal, ft
from danaus.ft.checkpointing import HTTPTransport
from danaus.ft.checkpointing.pg_transport import PGTransport
from waiting import PATIENCE, wait_until

LONG = timedelta(seconds=PATIENCE)


def state(value):
    return {
        "strided": torch.full((700, 300), value).t(),
        "nested": [torch.tensor(value, dtype=torch.bfloat16), torch.empty(0, 2)],
        "plain": value,
    }


@pytest.fixture
def http():
    with ExitStack() as stack:
        pair = [HTTPTransport(LONG, num_chunks=0) for _ in range(2)]
        for transport in pair:
            stack.callback(transport.shutdown)
        yield pair


def test_a_receiver_waits_for_the_step_and_gets_its_latest_offer(http):
    sender, receiver = http
    sender.send_checkpoint([1], 3, state(1.0), LONG)
    # A receiver in mid-transfer keeps the offer in memory.
    with closing(_heal.Source(sender.metadata())) as slow:
        slow.pin(0)
        wait_until(lambda: sender._outlet.lowest_pin == 0)
        sender.disallow_checkpoint()
        with pytest.raises(TimeoutError, match="step 3"):
            receiver.recv_checkpoint(0, sender.metadata(), 3, timedelta(milliseconds=10))
    with ThreadPoolExecutor() as pool:
        early = pool.submit(receiver.recv_checkpoint, 0, sender.metadata(), 3, LONG)
        sender.send_checkpoint([1], 3, state(2.0), LONG)
        torch.testing.assert_close(early.result(), state(2.0))


def test_a_past_step_is_refused(http):
    sender, receiver = http
    sender.send_checkpoint([1], 3, state(1.0), LONG)
    with pytest.raises(RuntimeError, match="past step 2"):
        receiver.recv_checkpoint(0, sender.metadata(), 2, LONG)
    with pytest.raises(ValueError, match="in the past"):
        sender.allow_checkpoint(2)


def test_a_process_group_fills_new_tensors_or_those_given(configure):
    groups = configure([ft.ProcessGroupGloo(LONG) for _ in range(3)])
    target = state(0.0)
    sender, fresh, in_place = (
        PGTransport(group, LONG, torch.device("cpu"), state_dict)
        for group, state_dict in zip(groups, [None, None, lambda: target], strict=True)
    )
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(sender.send_checkpoint, [1, 2], 5, state(2.0), LONG)
        for receiver in (fresh, in_place):
            received = receiver.recv_checkpoint(0, sender.metadata(), 5, LONG)
            torch.testing.assert_close(received, state(2.0))
        sent.result()
    torch.testing.assert_close(target, state(2.0) | {"plain": 0.0})
