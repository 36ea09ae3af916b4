"""Waiting for a condition, which is what tests do in place of sleeping."""

import time

# Far beyond what anything takes on a loaded machine: reaching it means a hang.
PATIENCE = 120


def wait_until(condition, what="the condition", patience=PATIENCE):
    """Returns the first truthy result of `condition`."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {patience} s for {what}"
        time.sleep(0.01)
    return result
