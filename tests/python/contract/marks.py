import pytest

from contract.subject import ON_MONARCH


def danaus_only(what_monarch_does):
    """Marks a rule that Danaus keeps and Monarch 0.7.0 does not."""
    return pytest.mark.skipif(ON_MONARCH, reason=f"Monarch {what_monarch_does}")
