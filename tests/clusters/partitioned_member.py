"""A replica that only reduces and votes. It tells of each commit, and of how it ends."""

import array
import json
import sys
import time

from danaus import _collective, _link, _quorum
from danaus.errors import AbortedError, FencedError, PeerError

LENGTH = 100_000


def train(link: _quorum.Member, group: _collective.Group, replica: int) -> None:
    share, total = array.array("f", [1 << replica]) * LENGTH, array.array("f", [0]) * LENGTH
    plan = link.next_plan()
    while True:
        if plan.epoch != group.epoch:
            group.configure(plan.epoch, [peer.data.decode() for peer in plan.members])
        try:
            group.allreduce(share, total).wait()
            link.vote(plan)
        except (AbortedError, PeerError):
            link.vote(plan, False, cut_off=sum(1 << index for index in group.cut_off))
        voted, plan = plan, link.next_plan()
        if plan.commits > voted.commits:
            print(json.dumps({"step": plan.commits, "sum": sorted(set(total))}), flush=True)
            time.sleep(0.02)


def main(lighthouse: str, replica: int) -> None:
    _link.join(lighthouse)
    group = _collective.Group()
    link = _quorum.Member(
        lighthouse,
        replica=replica,
        incarnation=1,
        data=group.address.encode(),
        abort_hook=group.abort_hook(),
        connect_timeout=None,
    )
    link.enter()
    try:
        train(link, group, replica)
    except FencedError as error:
        print(json.dumps({"end": str(error)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
