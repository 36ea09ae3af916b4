"""A trainer as the work of a run. The controller names this class, so it imports no torch."""

from danaus.replicas import Seat
from danaus.replicas.job import Report
from danaus.train.results import Export, Result
from danaus.train.settings import Settings


class Training:
    def __init__(self, settings: Settings, seat: Seat, report: Report) -> None:
        from danaus.train.trainer import Trainer

        self._trainer = Trainer(settings, seat, report)

    def run(self) -> Result | None:
        from danaus.ft.member import PoisonedError

        try:
            return self._trainer.run()
        except PoisonedError:
            # No replica is to blame, and the last commit is still to be saved.
            return None

    def save(self) -> None:
        self._trainer.save()

    def export(self) -> Export | None:
        return self._trainer.export()
