"""Joins a matrix product with the ops around it, so that what passes between them never goes to memory."""

from collections import Counter
from dataclasses import replace

from ..kernels.constants import PANEL
from . import ops
from .graph import Graph
from .interface import Weights
from .ops import Buffer, FusedLinear, Op, Tensor


def fuse_products(graph: Graph, weights: Weights) -> Graph:
    """The graph with every `Linear` as a `FusedLinear`.

    An op joins in only if nothing else reads the values in between. The fused op runs where the last of them did.
    """
    reads = Counter(tensor.buffer for op in graph.ops for tensor in op.inputs.values())
    reads.update(tensor.buffer for tensor in graph.outputs.values())
    writers: dict[Buffer | Op, Op] = {}  # in order. An op that writes no buffer is its own key
    gated = {op.out.buffer for op in graph.ops if isinstance(op, ops.Linear) and can_gate(op, weights)}

    def writer_of(*parts: Tensor) -> Op | None:
        """The op that produces exactly these tensors, if nothing else reads them."""
        buffer, width = parts[0].buffer, parts[0].width
        is_whole = parts == tuple(Tensor(buffer, offset, width) for offset in range(0, buffer.width, width))
        return writers.get(buffer) if is_whole and reads[buffer] == len(parts) else None

    def joined(op: Op) -> tuple[Op, Op | None]:
        """Returns the fused op and the one that it absorbed."""
        match op:
            case ops.Linear(out, x, weight, bias):
                norm = writer_of(x)
                if isinstance(norm, ops.Norm) and norm.weight.shape == (x.width,):
                    return FusedLinear(out, norm.x, weight, bias, norm), norm
                return FusedLinear(out, x, weight, bias), None
            case ops.Activate(out, x, activation, factor) if not factor or x.buffer in gated:
                product = writer_of(x, factor) if factor else writer_of(x)
                if isinstance(product, FusedLinear) and not (product.activation or product.residual):
                    return replace(product, out=out, activation=activation, is_gated=bool(factor)), product
            case ops.Add(out, a, Tensor() as b):
                for term, residual in ((b, a), (a, b)):
                    product = writer_of(term)
                    if isinstance(product, FusedLinear) and not product.residual:
                        return replace(product, out=out, residual=residual), product
        return op, None

    for op in graph.ops:
        fused, earlier = joined(op)
        if earlier and earlier.output:
            del writers[earlier.output.buffer]
        writers[op.output.buffer if op.output else op] = fused
    return replace(graph, ops=tuple(writers.values()))


def can_gate(op: ops.Linear, weights: Weights) -> bool:
    """Whether the two halves of its outputs can be computed together."""
    return op.out.width % (2 * PANEL) == 0 and len(weights[op.weight].matrices) == 1
