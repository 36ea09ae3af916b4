"""Where a run's events go: the journal, the totals and the screen."""

import socket
import time

from danaus.replicas import journal, views
from danaus.replicas.job import Event, Job
from danaus.replicas.progress import Progress
from danaus.replicas.tensorboard import TensorBoard


class Record:
    def __init__(self, job: Job) -> None:
        self.progress = Progress(job.replicas, journal.read(job.out))
        self._journal = journal.Journal(job.out)
        self._view = views.open_view(job, self.progress)
        self._tensorboard = TensorBoard(job.out, self.progress) if job.tensorboard else None
        self._host = socket.gethostname()

    def add(self, event: Event) -> None:
        was_writing = self._journal.error is None
        self._journal.write({"t": event["t"], "event": event["event"]} | event)
        self.progress.add(event)
        self._view.show(event)
        if self._tensorboard:
            self._tensorboard.show(event)
        if was_writing and (trouble := self._trouble()):
            self._view.show({"t": time.time(), "event": "warning", "cause": trouble})

    def note(self, event: str, **fields: object) -> None:
        self.add({"t": time.time(), "event": event, **fields})

    def proc(self, event: str, role: str, pid: int, **fields: object) -> None:
        self.note(event, role=role, pid=pid, **{"host": self._host, **fields})

    def refresh(self) -> None:
        self._view.refresh()

    def close(self) -> str | None:
        """Says what is wrong, if events are missing from the journal."""
        self._view.close()
        if self._tensorboard:
            self._tensorboard.close()
        self._journal.close()
        return self._trouble()

    def _trouble(self) -> str | None:
        error = self._journal.error
        return f"cannot write {self._journal.path}: {error.strerror}" if error else None
