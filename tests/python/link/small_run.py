"""A run with every kind of listener, in one process.

For each line of input it takes steps, makes a new connection to each listener, and answers.
"""

import array
import json
import os
import sys
from contextlib import closing

from danaus import _collective, _heal, _quorum


def on_host(name, make):
    os.environ["DANAUS_HOST_ID"] = name
    return make()


lighthouse = _quorum.Lighthouse(
    "127.0.0.1:0", replicas=1, heartbeat_timeout=None, join_timeout=None, hang_timeout=1e6
)
member = _quorum.Member(lighthouse.address, replica=0, incarnation=1, connect_timeout=None)
member.enter()
group, outlet = on_host("a", _collective.Group), on_host("a", _heal.Outlet)
outlet.publish(1, [b"state"])
print(json.dumps([lighthouse.address, group.address, outlet.address]), flush=True)

for epoch, _ in enumerate(sys.stdin, 1):
    joiner = _quorum.Member(lighthouse.address, replica=1, incarnation=epoch, connect_timeout=None)
    with closing(joiner), closing(on_host("b", _collective.Group)) as other:
        joiner.latest()
        with closing(_heal.Source(outlet.address, silence=600)) as source:
            _heal.fetch([source], 1, lambda sizes: list(map(bytearray, sizes)), lambda _: None)
            assert source.transport != "shm"
        for each in (group, other):
            each.configure(epoch, [group.address, other.address])
        for _ in range(5):
            sums = [array.array("f", [1]) * 50_000 for _ in range(2)]
            for work in [group.allreduce(sums[0], sums[0]), other.allreduce(sums[1], sums[1])]:
                work.wait()
            member.vote(member.next_plan(), ok=set(sums[0]) == {2})
    print(member.next_plan().commits, flush=True)
