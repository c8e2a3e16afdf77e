"""What a GPU needs besides the weights and the cache. Unlike the CPU's, that memory is taken even if it is not used."""

from collections.abc import Sequence

from ..backends import ops
from ..backends.graph import Graph
from ..backends.planner import plan_buffers
from ..backends.steps import row_stride
from ..config import EngineConfig
from ..models.loaded_model import LoadedModel

_PROGRAM_BYTES = 128 << 20  # for each graph: its kernels' scratch, attention's workspace, and its CUDA graphs


def working_bytes(models: Sequence[LoadedModel], config: EngineConfig) -> int:
    """An estimate from the graphs alone, so that it is known before anything is loaded."""
    total, max_rows = 0, config.max_num_batched_tokens
    for each in models:
        model = each.model
        total += _graph_bytes(model.graph, max_rows) + 4 * max_rows * model.vocab_size  # the sampler's scores
        if length := model.cache_layout.encoder_length:
            total += _graph_bytes(model.cross_attention_graph, length)
        if model.encoder and each.has_encoder:
            total += _graph_bytes(model.encoder.graph, length)
    return total


def _graph_bytes(graph: Graph, max_rows: int) -> int:
    sizes = list[int]()

    def floats(rows: ops.Rows, width: int) -> int:
        return (rows if isinstance(rows, int) else max_rows) * row_stride(width)

    def workspace_floats(op: ops.Op) -> int | None:
        if isinstance(op, ops.Experts):  # each row once for each of its experts: as input, hidden twice, and output
            return op.routes.width // 2 * floats(op.x.rows, 2 * op.x.width + 3 * op.down.shape[1])
        return floats(op.x.rows, op.x.width) if isinstance(op, ops.Linear | ops.HeadLinear) else None

    def allocate(count: int) -> int:
        sizes.append(count)
        return count

    plan_buffers(graph, lambda buffer: floats(buffer.rows, buffer.width), allocate, workspace_floats)
    return 4 * sum(sizes) + _PROGRAM_BYTES
