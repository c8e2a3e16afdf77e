"""Gives a graph's buffers their memory. A buffer that no later op reads hands its memory on."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from .graph import Graph
from .ops import Buffer, Op

Kind = TypeVar("Kind", bound=Hashable)
Memory = TypeVar("Memory")


def plan_buffers(
    graph: Graph,
    kind_of: Callable[[Buffer], Kind],
    allocate: Callable[[Kind], Memory],
    workspace_of: Callable[[Op], Kind | None] = lambda op: None,
) -> dict[Buffer | Op, Memory]:
    """The memory of each buffer, and of each op that needs a workspace while it runs.

    A kind is whatever a backend needs in order to allocate, such as a shape and a type. Memory is reused within a kind.
    """
    last_use: dict[Buffer, Op] = {}
    for op in graph.ops:
        last_use |= {tensor.buffer: op for tensor in (*op.inputs.values(), op.output) if tensor}
    for tensor in graph.outputs.values():
        last_use.pop(tensor.buffer, None)
    ending: dict[Op, list[Buffer | Op]] = defaultdict(list)
    for buffer, op in last_use.items():
        ending[op].append(buffer)

    plan: dict[Buffer | Op, Memory] = {}
    kinds: dict[Buffer | Op, Kind] = {}
    free: dict[Kind, list[Memory]] = defaultdict(list)

    def place(user: Buffer | Op, kind: Kind) -> None:
        kinds[user], plan[user] = kind, free[kind].pop() if free[kind] else allocate(kind)

    if graph.input:
        place(graph.input.buffer, kind_of(graph.input.buffer))
    for op in graph.ops:
        if op.output:
            place(op.output.buffer, kind_of(op.output.buffer))
        if (workspace := workspace_of(op)) is not None:
            place(op, workspace)
            ending[op].append(op)
        for user in ending[op]:
            free[kinds[user]].append(plan[user])
    return plan
