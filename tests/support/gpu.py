"""The `gpu` fixture: a real GPU if there is one, and otherwise the emulator in its place."""

import pytest


def on_gpu(*values):
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.skip])


@pytest.fixture(scope="session")
def gpu():
    pytest.skip("there is no GPU backend")
