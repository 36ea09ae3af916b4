"""Runs as one HTML file."""

from collections.abc import Sequence
from pathlib import Path

from danaus._text import printable
from danaus.dashboard.document import document
from danaus.dashboard.history import History
from danaus.dashboard.summary import details, summarize


def report(directories: Sequence[Path]) -> str:
    """Raises UsageError if one of them holds no run."""
    runs = []
    names = [directory.resolve().name for directory in directories]
    for directory in directories:
        history = History(directory)
        history.update()
        run = summarize(history)
        if names.count(directory.resolve().name) > 1:
            run["name"] = printable(str(directory))
        for failure in run["failures"]:
            failure["details"] = details(history, failure["number"])
        runs.append(run)
    return document(runs)
