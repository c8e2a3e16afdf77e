"""`Target` for the CPU."""

from collections.abc import Iterator

from numpy.typing import DTypeLike

from ...kernels.cpu.query_tiles import QUERY_TILE
from ...kernels.cpu.walk import ROWS_PER_TASK
from .. import ops
from ..cache_spec import Heads
from ..interface import Weights
from ..matrices.matrix import Stack
from ..steps import Array, Step
from ..target import Attention
from . import attention, memory
from .expert_products import ExpertProduct
from .head_linear import HeadLinearLowering
from .linear import LinearLowering


class CpuTarget:
    query_tile = QUERY_TILE
    pairs_per_block = ROWS_PER_TASK

    def __init__(self, num_threads: int = 1) -> None:
        self.num_threads = num_threads

    def allocate(self, count: int, dtype: DTypeLike) -> Array:
        return memory.allocate(count, dtype)

    def copy(self, source: Array, target: Array) -> None:
        target[:] = source

    def linear(self, op: ops.FusedLinear, weights: Weights, max_rows: int) -> LinearLowering:
        return LinearLowering(op, weights, max_rows, self.num_threads)

    def head_linear(self, op: ops.HeadLinear, weights: Weights, max_rows: int) -> HeadLinearLowering:
        return HeadLinearLowering(op, weights, self.num_threads)

    def expert_product(self, op: ops.Experts, stack: Stack, width: int, max_pairs: int) -> ExpertProduct:
        return ExpertProduct(op, stack, width, max_pairs, self.num_threads)

    def attention_workspace_floats(self, heads: Heads, max_rows: int, length: int, *, is_encoder: bool) -> int:
        """An encoder has queries enough for every thread, so its attention is never split."""
        return 0 if is_encoder else attention.workspace_floats(heads.num_kv_heads, length, self.num_threads)

    def attention_steps(self, operands: Attention, workspace: Array | None) -> Iterator[Step]:
        return attention.steps(operands, workspace, self.num_threads)
