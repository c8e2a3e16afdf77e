"""A GPU's own clock, for timing what lies within one graph."""

from typing import Any

from numba import types

from ..primitive import I64, primitive
from .lanes import emit_nvvm


@primitive
def nanoseconds(_: Any) -> Any:
    """Some GPUs advance it only once in a microsecond."""
    return types.int64(), lambda builder: emit_nvvm(builder, "read.ptx.sreg.globaltimer", I64)
