"""What fits in a cache that is otherwise empty. A request that passes here can always be finished."""

import sys
from dataclasses import dataclass

from ..backends.cache_spec import PAGE_SIZE, CacheLayout, pages_for


@dataclass(frozen=True)
class CacheLimits:
    layout: CacheLayout
    num_pages: tuple[int, ...]
    num_slots: int = 0

    def max_tokens(self, encoder_length: int = 0) -> int:
        """The most that one sequence can compute."""
        limits = [
            max(num_pages - self.layout.encoder_pages(number, encoder_length), 0) * PAGE_SIZE
            for number, (group, num_pages) in enumerate(zip(self.layout.groups, self.num_pages, strict=True))
            if num_pages < (group.window_pages or sys.maxsize)  # a pool that holds a whole window sets no limit
        ]
        return min(limits, default=sys.maxsize)

    def holds_beams(self, num_beams: int, num_prompt_tokens: int, num_new_tokens: int, encoder_length: int) -> bool:
        """Beams share the prompt's full pages. Each needs a slot, and so does the state that it forks from."""
        shared = num_prompt_tokens // PAGE_SIZE
        own = pages_for(num_prompt_tokens + num_new_tokens) - shared
        for number, (group, num_pages) in enumerate(zip(self.layout.groups, self.num_pages, strict=True)):
            needed = min(shared + num_beams * own, num_beams * ((group.window_pages or sys.maxsize) + 1))
            if needed + self.layout.encoder_pages(number, encoder_length) > num_pages:
                return False
        return not self.layout.states or 2 * num_beams <= self.num_slots
