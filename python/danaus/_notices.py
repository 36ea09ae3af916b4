"""What a run asks of this process when its host is about to be taken away."""

import threading

leave = threading.Event()
"""Leave the quorum after the next commit: another replica holds the state."""

save = threading.Event()
"""Write a checkpoint after the next commit: no replica on a safe host holds the state."""
