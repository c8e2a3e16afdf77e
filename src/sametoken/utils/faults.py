"""Contains the faults of code that no result depends on."""

import logging
from types import TracebackType

_log = logging.getLogger("sametoken")


class FaultLog:
    """A reusable context manager that swallows exceptions. It logs only the first, as one may recur in each step."""

    def __init__(self, message: str) -> None:
        self.has_failed = False
        self._message = message

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.has_failed:
            _log.error("sametoken: %s", self._message, exc_info=error)
        self.has_failed = True
        return True
