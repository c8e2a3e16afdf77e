"""Memory that a kernel finds by address."""

from typing import Any

from numba import types
from numpy.typing import DTypeLike

from .contexts import target_context
from .pointers import PointerType
from .primitive import primitive


def pointer_to(dtype: DTypeLike) -> Any:
    """A primitive that turns an address into such a pointer."""
    kind = PointerType(dtype)

    @primitive
    def pointer_at(_: Any, address: Any) -> Any:
        def emit(builder: Any, address: Any) -> Any:
            return builder.inttoptr(address, target_context().get_value_type(kind))

        return kind(types.int64), emit

    return pointer_at
