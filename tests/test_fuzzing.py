"""The first cases of each fuzzer. The counts show that they reach both success and refusal."""

import pytest

from tests.fuzz import fuzz


@pytest.mark.parametrize(
    ("target", "count", "endings"),
    [("schemas", 150, ("stop", "refused")), ("bodies", 300, (200, 400)), ("rows", 150, ("answered", "refused"))],
)
def test_no_drawn_input_crashes_hangs_or_slips_through(target, count, endings):
    found = fuzz(target, range(count))
    assert all(found[ending] >= 10 for ending in endings), found
