"""The emulator and the comparisons can fail: each test breaks the PTX that we ship in one way, and is caught."""

import itertools
import re

import pytest

from sametoken import SametokenError
from sametoken.kernels.language.compiler import Kernel
from tests.backends.cuda.test_digests import QUICK
from tests.backends.cuda.test_products import normal, random_part
from tests.support.all_kernels import gpu_kernels
from tests.support.digest import digests_of
from tests.support.gpu_schedules import force_schedule
from tests.support.graphs import run_fixed, same_on_both
from tests.test_portability import PINNED, arguments_for  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("emulator")  # on hardware a race may go unseen, and a fault ends the process


_SHIPPED = Kernel.ptx
_FMA = r"\bfma\.rn\.f32\s+(%\w+), (%\w+), (%\w+), (?!\1;)(%\w+);"
_UNFUSED = r"mul.rn.f32 \1, \2, \3; add.rn.f32 \1, \1, \4;"


@pytest.fixture
def mutants(monkeypatch):
    """For each match of a pattern in a kernel's PTX in turn, yields while that one match is replaced."""

    def mutants(name, pattern, replacement):
        kernel, dtype = gpu_kernels()[name]
        text, entry = _SHIPPED(kernel, dtype)
        for match in re.finditer(pattern, text):
            mutant = text[: match.start()] + match.expand(replacement) + text[match.end() :], entry
            monkeypatch.setattr(
                Kernel, "ptx", lambda each, weights=None, ptx=mutant: ptx if each is kernel else _SHIPPED(each, weights)
            )
            yield

    return mutants


def product_differs(kind="bfloat16"):
    def multiply(weights):
        matrix = weights.matrix(random_part(kind, 64, 512))
        return run_fixed(weights, normal(5, 512), lambda graph, x: graph.linear(x, matrix))

    try:
        same_on_both(multiply)
    except AssertionError as error:
        return "differ" in str(error)
    return False


@pytest.mark.parametrize(
    ("kind", "schedule", "name", "pattern", "replacement"),
    [
        pytest.param("bfloat16", 1, "matmul_bfloat16_8x32", r"\bbar\.sync\s+0;", "", id="no block barrier"),
        pytest.param("Q4_K", 2, "mma_Q4_K_16x32", r"\bbar\.sync\s+0;", "", id="no block barrier around mma"),
        pytest.param("bfloat16", 1, "matmul_bfloat16_8x32", r"\bbar\.warp\.sync\s[^;]*;", "", id="no warp barrier"),
        pytest.param("bfloat16", 1, "matmul_bfloat16_8x32", _FMA, _UNFUSED, id="an unfused multiply-add"),
    ],
)
def test_one_changed_instruction_changes_a_product(mutants, monkeypatch, kind, schedule, name, pattern, replacement):
    """Not every match matters to one small product: some barriers only part a block's tasks."""
    force_schedule(monkeypatch, schedule)
    assert not product_differs(kind)
    assert any(product_differs(kind) for _ in mutants(name, pattern, replacement))


def test_one_unfused_multiply_add_changes_a_digest(mutants, unchecked_gpu, arguments_for):  # noqa: F811
    """`test_digests.py` shows that the shipped kernels give it."""
    first_few = itertools.islice(mutants("matmul_bfloat16_8x32", _FMA, _UNFUSED), 4)
    assert any(digests_of(arguments_for(QUICK), unchecked_gpu) != PINNED[QUICK] for _ in first_few)


def test_a_store_out_of_bounds_is_a_fault(mutants, monkeypatch, emulator):
    force_schedule(monkeypatch, 1)
    next(mutants("matmul_bfloat16_8x32", r"(\bst\.global\.\w+\s+\[%\w+)\]", r"\1+65536]"))
    with pytest.raises(SametokenError):
        product_differs()
    (fault,) = emulator.recover()
    assert re.search(r"matmul_bfloat16_8x32, line \d+ \(`st.global.* out of bounds", fault)
