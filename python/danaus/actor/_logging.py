"""What the runtime does to the `logging` module."""

import logging
from functools import cache
from typing import Any

from danaus.actor import _context, config


@cache
def prefix_records() -> None:
    """Makes each message say which actor logged it."""
    make_record = logging.getLogRecordFactory()

    def make_prefixed_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        context = _context.current.get(_context.root)
        is_text = isinstance(record.msg, str) and record.msg
        if context and is_text and config.prefix_python_logs_with_actor:
            prefix = f"[actor={context.actor_instance}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + record.msg
        return record

    logging.setLogRecordFactory(make_prefixed_record)


def set_level(level: int) -> None:
    logging.getLogger().setLevel(level)
    # This handler prints when the program has set up none of its own.
    if logging.lastResort:
        logging.lastResort.setLevel(level)
