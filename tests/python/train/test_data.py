import pytest
import torch

from danaus.train.data import Data


@pytest.fixture
def counting(tmp_path):
    """Data of `sequences` sequences, each of which starts with its own number."""

    def counting(sequences, batch_size=1, seed=0):
        path = tmp_path / f"{sequences}.bin"
        if not path.exists():
            path.write_bytes(bytes(i // 2 for i in range(2 * sequences + 1)))
        return Data(path, batch_size, seq_len=2, seed=seed)

    return counting


def epoch(data, index):
    numbers = range(index * data.epoch_sequences, (index + 1) * data.epoch_sequences)
    return [data.microbatch(number)[0, 0].item() for number in numbers]


@pytest.mark.parametrize("sequences", [2, 3, 19, 41, 64, 255])
def test_an_epoch_and_the_held_out_part_hold_each_sequence_once(counting, sequences):
    data = counting(sequences)
    held_out = data.held_out()[:, 0].tolist()
    assert held_out
    for index in range(2):
        assert sorted(epoch(data, index) + held_out) == list(range(sequences))


def test_the_order_follows_from_the_seed_and_the_epoch(counting):
    first = epoch(counting(100), 0)
    assert first == epoch(counting(100), 0)
    assert first != epoch(counting(100), 1)
    assert first != epoch(counting(100, seed=1), 0)


def test_the_order_never_changes(counting):
    """A checkpoint names microbatches only by number."""
    assert epoch(counting(100), 0)[:6] == [8, 61, 88, 90, 71, 89]


def test_ranks_share_a_microbatch(counting):
    data = counting(100, batch_size=6)
    shares = [data.microbatch(15, rank, 3) for rank in range(3)]
    assert torch.equal(torch.cat(shares), data.microbatch(15))
