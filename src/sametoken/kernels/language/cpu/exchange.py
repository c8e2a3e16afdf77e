"""The atomic operation that claims a task."""

from typing import Any

from numba import types

from ..primitive import primitive


@primitive
def compare_exchange(_: Any, pointer: Any, expected: Any, value: Any) -> Any:
    """Write `value` if `expected` is there, and return what was there before."""

    def emit(builder: Any, address: Any, expected: Any, value: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(address, expected, value, "acq_rel", "acquire"), 0)

    return types.int64(pointer, types.int64, types.int64), emit
