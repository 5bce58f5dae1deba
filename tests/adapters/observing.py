"""What a patch logs, and what a patched model launches."""

import logging
from contextlib import contextmanager

from dropin.adapters import fallback
from dropin.paths import watching_launches


@contextmanager
def logged():
    """Yields a list of "LEVEL message", to which even a warning that is given only once comes again."""
    lines, logger, handler = [], logging.getLogger("dropin"), logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    level = logger.level
    fallback._warn_once.cache_clear()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def launched():
    names = []
    with watching_launches(lambda launch: names.append(launch.name)):
        yield names
