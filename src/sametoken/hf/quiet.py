"""Silences those of transformers' warnings that do not apply here."""

import contextlib
import logging
from collections.abc import Iterator

_UNTRUE = ("right-padding", "generation flags are not valid", "Both `m", "together with generation-related")


@contextlib.contextmanager
def quiet_generation(phrases: tuple[str, ...] = _UNTRUE) -> Iterator[None]:
    """Right padding is harmless, and the fallback's settings for one row are not the caller's."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not any(phrase in str(record.msg) for phrase in phrases)

    loggers = [logging.getLogger(f"transformers.generation.{name}") for name in ("utils", "configuration_utils")]
    for logger in loggers:
        logger.addFilter(is_wanted)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_wanted)
