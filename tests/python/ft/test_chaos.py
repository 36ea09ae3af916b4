"""Faults that fall on top of each other, and on heals that are under way."""

import random
import time

import pytest

from ft.learner import Job

EXACT = {"exact": True, "microbatches": 5, "bucket_bytes": 1000}
STREAMING = {"sync_every": 6, "fragments": 3, "delay": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [Job(options=EXACT), Job(ranks=2), Job("diloco", STREAMING)],
    ids=["exact", "sharded", "streaming"],
)
def test_any_mix_of_kills_leaves_equal_replicas(cluster, job):
    run, chance = cluster(job, 3), random.Random(0)
    run.commit_by(0, 1, 2)
    for _ in range(5):
        spared = chance.randrange(3)
        for _ in range(3):
            # Not to order anything: it only spreads the faults over the stages of a heal.
            time.sleep(chance.random() * 0.15)
            victim = chance.randrange(3)
            if victim == spared:
                run.replace_lighthouse()
            else:
                run.restart(victim)
        for replica in range(3):
            run[replica].wait_for("joined")
        run.commit_by(0, 1, 2)
    if job.sync == "ddp":
        run.finish_like_plain_pytorch()
    else:
        run.finish()
