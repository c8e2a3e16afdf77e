"""The kernel language, where sametoken takes a shorter way through Numba than `njit` does."""

import gc
import itertools
import math
import warnings

import numba
import numpy as np
import pytest

from sametoken.backends.cpu.program import Program
from sametoken.backends.cpu.thread_pool import ThreadPool
from sametoken.backends.steps import Count, Step
from sametoken.kernels.language import frontend
from sametoken.kernels.language.compiler import Kernel
from sametoken.kernels.language.cpu.tiles import TILE_ROWS, store_tile, with_tile
from sametoken.kernels.language.pointers import Doubles, Floats, Ints
from sametoken.kernels.language.primitive import inline, subroutine


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """Its key does not cover this file."""
    monkeypatch.setenv("SAMETOKEN_CACHE_DIR", str(tmp_path))


def arithmetic(floats, integers, out):
    a, b, n = floats[0], floats[1], integers[0]
    out[0], out[1], out[2], out[3] = min(a, b), max(a, b), min(a, 0.1), max(n, a, 2)
    out[4], out[5], out[6] = int(floats[2] * 3), int(n) << 31, int(a > b) + max(n, -3)
    out[7], out[8], out[9], out[10] = n // 4, n % 4, a * b + n, floats[2] ** 2


def test_scalars_have_the_types_and_values_that_njit_gives_them():
    inlined, reference = inline(arithmetic), numba.njit(error_model="numpy")(arithmetic)

    @Kernel
    def scalars(start: int, stop: int, part: int, scratch: Floats, floats: Floats, n: Ints, out: Doubles) -> None:
        inlined(floats, n, out)

    for a, b, n in [(0.3, 0.7, 7), (math.nan, 1.0, -7), (1.0, math.nan, 2**24 + 1), (-0.0, 0.0, -(2**31))]:
        operands, (actual, expected) = (np.float32([a, b, -2.9]), np.int32([n])), np.zeros((2, 11))
        ThreadPool(1).run(Program([Step(scalars, (*operands, actual), Count(1))]))
        reference(*operands, expected)
        assert list(map(repr, actual)) == list(map(repr, expected))


def loops(bounds, out):
    low, high, count = bounds[0], bounds[1], 0
    for index in range(low, high):
        out[count], count = index // 4 + index % 8 / 8, count + 1
    for index in range(low, high, 3):
        out[count], count = index // 3 + index % 6 / 8, count + 1
    for index in range(high, low, -4):
        out[count], count = index // 1 + index % -2 / 8, count + 1
    out[count] = math.inf


def test_ranges_and_divisions_are_pythons():
    called = subroutine(loops)

    @Kernel
    def looping(start: int, stop: int, part: int, scratch: Floats, bounds: Ints, out: Doubles) -> None:
        called(bounds, out)

    for bounds in itertools.product((-9, -1, 0, 3, 4, 12), repeat=2):
        actual, expected = np.zeros((2, 40))
        ThreadPool(1).run(Program([Step(looping, (np.int32(bounds), actual), Count(1))]))
        loops(bounds, expected)
        assert actual.tolist() == expected.tolist()


def test_a_function_is_read_once_and_a_constant_gets_a_version_only_if_it_must(monkeypatch):
    read, real = [], frontend._read
    monkeypatch.setattr(frontend, "_read", lambda function, *rest: read.append(function) or real(function, *rest))
    shifted = inline(lambda target, offset: target + offset)
    fill = inline(lambda zeros, target: store_tile(shifted(shifted(target, 1), 2), 0, zeros))

    @Kernel
    def tiles(start: int, stop: int, part: int, scratch: Floats) -> None:
        with_tile(stop, fill, (scratch,))

    assert len(tiles.source().modules) == 2 + TILE_ROWS + 1  # the entry, the kernel, and the versions
    assert len(read) == 3


@pytest.mark.parametrize("decorator", [inline, subroutine])
def test_a_kernel_that_could_raise_is_refused(decorator):
    @decorator
    def fill(target, step):
        for index in range(0, 8, step):  # the step may be zero
            target[index] = 0

    @Kernel
    def unsafe(start: int, stop: int, part: int, scratch: Floats) -> None:
        fill(scratch, part)

    with pytest.raises(RuntimeError, match="calls outside code"):
        unsafe.module()


def test_translating_leaves_other_threads_their_warning_filters_and_restores_the_collector(monkeypatch):
    @Kernel
    def doubled(start: int, stop: int, part: int, scratch: Floats) -> None:
        scratch[0] = 2 * scratch[1]

    doubled.source()  # Numba's imports come first
    thresholds = gc.get_threshold()
    with monkeypatch.context() as patches:
        patches.setattr(warnings, "catch_warnings", None)
        doubled.source()
    assert gc.get_threshold() == thresholds
