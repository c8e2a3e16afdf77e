"""Makes fresh memory resident."""

from ..language.compiler import Kernel
from ..language.pointers import Floats, Ints

_PAGE_WORDS = 1024  # the smallest page of any system


@Kernel
def touch(start: int, stop: int, part: int, scratch: Floats, data: Ints, item_words: int) -> None:
    """Writes zeros into every page of the items. A read would only map the system's shared page of zeros."""
    for word in range(start * item_words, stop * item_words, _PAGE_WORDS):
        data[word] = 0
    data[stop * item_words - 1] = 0
