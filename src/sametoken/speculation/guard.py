"""A drafter is never trusted."""

import logging
from collections.abc import Sequence

from .drafter import Draft, Drafter

_log = logging.getLogger("sametoken")


class Guarded:
    """Cuts each draft at its limit or its first invalid token, and retires a drafter that raises."""

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        self.drafter = drafter
        self.has_failed = False
        self._vocab_size = vocab_size

    def extend(self, drafts: Sequence[Draft]) -> None:
        """Afterwards each draft is longer or closed."""
        before = [(len(draft.tokens), draft.limit) for draft in drafts]
        try:
            if not self.has_failed:
                self.drafter.extend(drafts)
        except Exception:
            _log.exception("sametoken: a drafter failed and is no longer used. Outputs are not affected.")
            self.has_failed = True
        for draft, (count, limit) in zip(drafts, before, strict=True):
            end, offered = count, min(len(draft.tokens), len(draft.confidences), limit)
            while end < offered and type(draft.tokens[end]) is int and 0 <= draft.tokens[end] < self._vocab_size:
                end += 1
            draft.limit = min(draft.limit, limit) if count < end == len(draft.tokens) else end
            del draft.tokens[end:], draft.confidences[end:]
