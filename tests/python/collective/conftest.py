import pytest

from danaus._collective import Group
from waiting import PATIENCE


@pytest.fixture
def make_groups():
    """Makes the members of a group in epoch 1. Each has a thread, so one test can drive all."""
    made = []

    def make(size):
        groups = [Group(PATIENCE) for _ in range(size)]
        made.extend(groups)
        for group in groups:
            group.configure(1, [member.address for member in groups])
        return groups

    yield make
    for group in made:
        group.close()
