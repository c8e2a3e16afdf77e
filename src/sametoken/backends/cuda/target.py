"""`Target` for a GPU."""

from collections.abc import Iterator

from numpy.typing import DTypeLike

from .. import ops
from ..cache_spec import Heads
from ..interface import Weights
from ..matrices.matrix import Stack
from ..steps import Array, Step
from ..target import Attention, ExpertProduct, OpLowering
from . import attention, linear
from .device import Device


class CudaTarget:
    query_tile = attention.QUERY_TILE
    pairs_per_block = linear.PAIRS_PER_BLOCK

    def __init__(self, device: Device) -> None:
        self.device, self.num_threads = device, device.num_multiprocessors

    def allocate(self, count: int, dtype: DTypeLike) -> Array:
        return self.device.allocate(count, dtype)

    def copy(self, source: Array, target: Array) -> None:
        self.device.copy(source, target)

    def linear(self, op: ops.FusedLinear, weights: Weights, max_rows: int) -> OpLowering:
        return linear.LinearLowering(op, weights, max_rows, self.num_threads)

    def head_linear(self, op: ops.HeadLinear, weights: Weights, max_rows: int) -> OpLowering:
        return linear.HeadLinearLowering(op, weights, max_rows, self.num_threads)

    def expert_product(self, op: ops.Experts, stack: Stack, width: int, max_pairs: int) -> ExpertProduct:
        return linear.ExpertProduct(op, stack, width, max_pairs, self.num_threads)

    def attention_workspace_floats(self, heads: Heads, max_rows: int, length: int, *, is_encoder: bool) -> int:
        return attention.workspace_floats(heads, max_rows, length, self.device)

    def attention_steps(self, operands: Attention, workspace: Array | None) -> Iterator[Step]:
        return attention.steps(operands, workspace, self.device)
