"""A run's figures, for Prometheus."""

import math
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import CollectorRegistry

from danaus.dashboard.history import History
from danaus.dashboard.summary import state_of
from danaus.replicas import requests

_COUNTED = {
    "failures": ("proc_failed", "Processes that failed."),
    "heals": ("heal", "Replicas that took the state from their peers."),
    "checkpoints": ("checkpoint", "Checkpoints written."),
    "rollbacks": ("rollback", "Returns to a checkpoint."),
    "hosts_lost": ("host_lost", "Hosts that were lost."),
}


class _Collector:
    def __init__(self, history: History) -> None:
        self._history = history

    def collect(self) -> Iterator[Metric]:
        history, commits = self._history, self._history.commits
        live = requests.is_heard(history.out)
        yield GaugeMetricFamily("danaus_live", "1 while the run goes on.", live)
        for name, (event, text) in _COUNTED.items():
            yield CounterMetricFamily(f"danaus_{name}", text, history.counts[event])
        if len(commits):
            yield from self._progress()
        training = GaugeMetricFamily(
            "danaus_replica_training", "1 while the replica trains.", labels=["replica"]
        )
        failures = CounterMetricFamily(
            "danaus_replica_failures", "The replica's failures.", labels=["replica"]
        )
        busy = GaugeMetricFamily(
            "danaus_replica_busy_seconds", "Its own work in each commit.", labels=["replica"]
        )
        for number, replica in sorted(history.replicas.items()):
            training.add_metric([str(number)], state_of(replica, live) == "training")
            failures.add_metric([str(number)], replica.failures)
            if replica.busy is not None:
                busy.add_metric([str(number)], replica.busy)
        yield from (training, failures, busy)

    def _progress(self) -> Iterator[Metric]:
        commits, evaluations = self._history.commits, self._history.evaluations
        gauges = {
            "step": (commits.steps[-1], "Optimizer steps committed."),
            "tokens": (commits.standing_tokens(), "Tokens committed, less those rolled back."),
            "loss": (commits.losses[-1], "The loss of the last commit."),
            "eval_loss": (evaluations[-1][2] if evaluations else None, "On held-out data."),
            "tokens_per_second": (commits.recent_rate(), "Over the last 32 commits."),
            "goodput_ratio": (commits.goodput(), "The rate, as a share of that with no fault."),
            "active_replicas": (commits.replicas[-1].bit_count(), "In the last commit."),
        }
        for name, (value, text) in gauges.items():
            if value is not None and not math.isnan(value):
                yield GaugeMetricFamily(f"danaus_{name}", text, value)


def exposition(history: History) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(history))
    return generate_latest(registry)
