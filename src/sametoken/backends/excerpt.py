"""Cuts a model down to one op of each kind, which is about one layer, with every kernel that the whole would run."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ..kernels.constants import LANES, PANEL
from . import ops
from .cache_spec import CacheLayout, CacheSpec, PagedSpec
from .fusion import fuse_products
from .graph import Graph
from .interface import DeviceWeight, Weights
from .matrices.matrix import Stack
from .ops import Buffer, Op, Param, Tensor

MAX_TOKENS = 4096
"""How much of a vocabulary is kept."""


class Excerpt:
    """Its weights are views of the model's own."""

    def __init__(self, weights: Weights) -> None:
        self.weights: dict[Param, DeviceWeight] = {}
        self._model_weights = weights
        self._matrices: dict[Hashable, Param] = {}  # the first of each shape and type
        self._specs: dict[CacheSpec, None] = {}
        self._written: dict[PagedSpec, PagedSpec] = {}  # the cache that stands for each of the model's

    @property
    def cache_layout(self) -> CacheLayout:
        """For all graphs so far."""
        return CacheLayout(self._specs)

    def of(self, graph: Graph) -> Graph:
        """An op like an earlier one is left out, and that one's result stands for its own. All results are outputs.

        So the values mean nothing. Every row must be one that needs logits, since the two kinds are not told apart.
        A graph that fills a cache must come before one that only reads it.
        """
        graph = fuse_products(graph, self._model_weights)
        first_of_kind, buffers, kept = dict[Hashable, Op](), dict[Buffer, Buffer](), list[Op]()
        on_vocabulary = _from_head_on(graph)
        for op in graph.ops:
            kind = (self._kind_of(op), op in on_vocabulary)
            if kind not in first_of_kind:
                kept += self._smaller(_reading(op, buffers), op in on_vocabulary)
                first_of_kind[kind] = kept[-1]
            first = first_of_kind[kind]
            if op.output and first.output:
                buffers[op.output.buffer] = first.output.buffer
            elif isinstance(op, ops.WriteCache) and isinstance(first, ops.WriteCache):
                self._written[op.spec] = first.spec
        for op in kept:
            self._note(op)
        outputs = {f"{_describe(op)} (op {number})": op.output for number, op in enumerate(kept) if op.output}
        return Graph(tuple(kept), outputs, graph.input)

    def _kind_of(self, value: Any) -> Any:
        """All of an op, or of a field of one, that can matter to the choice of a kernel or to the path through it."""
        if isinstance(value, Tensor):
            return isinstance(value.rows, int) and value.rows, value.width, value.buffer.width, value.offset % LANES
        if isinstance(value, Param):
            matrices = getattr(self._model_weights[value], "matrices", ())
            return value.shape, *((each.multiplier().type_name, each.data.shape) for each in matrices)
        if isinstance(value, CacheSpec):
            return replace(value, name="")
        if isinstance(value, Op | ops.RelativeBias):
            return type(value), *map(self._kind_of, vars(value).values())
        return value

    def _smaller(self, op: Any, is_on_vocabulary: bool) -> list[Op]:
        """With less of a vocabulary or fewer experts, and with the matrices and the cache of earlier ops."""
        matrices = {name: each for name, each in vars(op).items() if isinstance(each, Param) and len(each.shape) == 2}
        op = replace(op, **{name: self._matrices.setdefault(self._kind_of(m), m) for name, m in matrices.items()})
        if isinstance(op, ops.PagedAttention):
            return [replace(op, spec=self._written[op.spec])]
        if isinstance(op, ops.Embed) and op.index == "token_ids":
            return [replace(op, table=self._first_rows(op.table, MAX_TOKENS))]
        if isinstance(op, ops.Experts):
            return self._with_few_experts(op)
        if is_on_vocabulary:
            op = replace(op, out=Tensor.new(op.out.rows, min(op.out.width, MAX_TOKENS)))
            if isinstance(op, ops.FusedLinear):
                return [replace(op, weight=self._first_rows(op.weight, MAX_TOKENS))]
            return [replace(op, **{name: replace(each, width=op.out.width) for name, each in op.inputs.items()})]
        return [op]

    def _with_few_experts(self, op: ops.Experts) -> list[Op]:
        """One more than a row takes, and at least one of each type. The input's first columns choose among them."""
        top_k, routes = op.routes.width // 2, Tensor.new(op.x.rows, op.routes.width)
        stacks = {name: each for name, each in vars(op).items() if isinstance(each, Param)}
        last = max(
            _start_of_last_type(self._model_weights[each]) * op.num_experts // each.shape[0]
            for each in (op.gate_up, op.down)
        )
        count = min(max(top_k, last) + 1, op.num_experts)
        fewer: dict[str, Any] = {
            name: self._first_rows(each, each.shape[0] // op.num_experts * count) for name, each in stacks.items()
        }
        route = ops.Route(routes, replace(op.x, width=count), ops.Routing(top_k), None, None)
        return [route, replace(op, routes=routes, num_experts=count, **fewer)]

    def _first_rows(self, param: Param, count: int) -> Param:
        if count >= param.shape[0]:
            return param
        shorter, weight = Param(param.name, (count, *param.shape[1:])), self._model_weights[param]
        if isinstance(weight, Stack):
            kept = weight.giving(count)
            matrices = (replace(each, data=each.data[: -(-len(outputs) // PANEL)]) for each, outputs in kept)  # type: ignore[type-var]
            weight = Stack(tuple(matrices), tuple(outputs for _, outputs in kept))
        self.weights[shorter] = weight
        return shorter

    def _note(self, value: Any) -> None:
        """Adds the weights and the caches that an op uses."""
        if isinstance(value, Param) and value not in self.weights:
            self.weights[value] = self._model_weights[value]
        elif isinstance(value, CacheSpec):
            self._specs[value] = None
        elif isinstance(value, Op | ops.RelativeBias):
            for each in vars(value).values():
                self._note(each)


def _start_of_last_type(stack: Stack) -> int:
    """The first row of the last matrix that has a type which no earlier one has."""
    starts: dict[str, int] = {}
    for matrix, outputs in zip(stack.matrices, stack.outputs, strict=True):
        starts.setdefault(matrix.multiplier().type_name, outputs.start)
    return max(starts.values())


def _from_head_on(graph: Graph) -> set[Op]:
    """The product that makes the logits, and the ops that then change them one by one."""
    if "logits" not in graph.outputs:
        return set()
    head = max(index for index, op in enumerate(graph.ops) if isinstance(op, ops.FusedLinear))
    return set(graph.ops[head:])


def _reading(op: Any, buffers: dict[Buffer, Buffer]) -> Any:
    """The op with these buffers in place of those that it reads."""
    inputs = {name: replace(each, buffer=buffers.get(each.buffer, each.buffer)) for name, each in op.inputs.items()}
    return replace(op, **inputs)


def _describe(op: Op) -> str:
    kind = "Linear" if isinstance(op, ops.FusedLinear) else type(op).__name__
    param = next((each for each in vars(op).values() if isinstance(each, Param)), None)
    return f"{kind} with {param.name}" if param else kind
