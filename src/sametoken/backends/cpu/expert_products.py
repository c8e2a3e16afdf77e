"""The CPU's steps for one of the two products of a layer of experts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.fused import for_each_expert
from .. import ops
from ..matrices.matrix import Stack
from ..steps import Array, Count, Step, Strided
from ..target import SortedPairs
from .products import WEIGHTS_ARGUMENT, Product, products_of
from .program import entry_of, words_of

_SIDE_ARGUMENT = 1  # as `WEIGHTS_ARGUMENT`


class _Share(NamedTuple):
    """One expert's part in a product."""

    step: Step  # for its type of weights. Only the side and the weights among its arguments are another expert's
    side: NDArray[Any] | int
    weights: NDArray[Any]


class ExpertProduct:
    """Gates and ups of different types are two products, which share one count of tasks.

    So both are cut as the first is, whatever the tuner has for their types.
    """

    def __init__(self, op: ops.Experts, stack: Stack, width: int, max_pairs: int, num_threads: int) -> None:
        self._num_experts, self._stack, self._max_pairs, self._num_threads = (
            op.num_experts,
            stack,
            max_pairs,
            num_threads,
        )
        self._products = products_of(stack, width, max_pairs)
        self._part_width = self._products[0].part_width(num_threads, num_shares=op.routes.width // 2)
        self.staging_floats = max(product.staging_floats for product in self._products)
        self.tasks_per_block = -(-len(self._products[0].outputs) // self._part_width)

    def steps(self, x: Strided, rows: Array, pairs: SortedPairs, staged: Array, y: Strided) -> Iterator[Step]:
        for product, shares in zip(self._products, self._shares(staged, y), strict=True):
            yield product.stage_step(x, rows, pairs.num_pairs, staged)
            yield _for_each_expert(shares, pairs.blocks, pairs.num_tasks)

    def _shares(self, staged: Array, y: Strided) -> list[list[_Share]]:
        """For each product, each expert's. In a stack of several matrices, each is one product of one expert.

        Each matrix of floats may then be packed in its own way, though all are staged alike.
        """
        matrices, products = self._stack.matrices, self._products
        num_held = self._num_experts if len(matrices) == 1 else 1
        steps: dict[tuple[int, str], Step] = {}
        shares: list[list[_Share]] = [[] for _ in products]
        for index, matrix in enumerate(matrices):
            number, multiplier = index % len(products), matrix.multiplier()
            if (key := (number, multiplier.type_name)) not in steps:
                product = Product(matrix, products[number].outputs, self._max_pairs)
                steps[key] = product.step_in_parts(staged, y, self._part_width, self._num_threads)
            shares[number] += (_Share(steps[key], multiplier.side, data) for data in np.split(matrix.data, num_held))
        return shares


def _for_each_expert(shares: list[_Share], blocks: NDArray[np.int32], num_tasks: Count) -> Step:
    """The steps of all types have the same entry, parts and scratch."""
    first, table = shares[0].step, np.array([words_of(share.step.arguments) for share in shares], np.int64)
    table[:, [_SIDE_ARGUMENT, WEIGHTS_ARGUMENT]] = [words_of((share.side, share.weights)) for share in shares]
    arguments = (entry_of(first), table, table.shape[1], blocks, first.num_parts)
    reached = tuple((each.step.arguments, *each[1:]) for each in shares)
    return Step(for_each_expert, arguments, num_tasks, scratch_floats=first.scratch_floats, reaches=reached)
