import functools
import gc
import logging
import os
import shutil
import sys

import pytest
import torch
import transformers

from sametoken import LLM, Transcriber
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import SMOL
from tests.support.whisper import TINY, write_whisper

pytest_plugins = ["tests.support.cli"]
transformers.logging.disable_progress_bar()
# OpenMP's and OpenBLAS's threads spin while they wait for one whose core another worker has. The variable reaches
# xdist's workers and child processes. The engine's own threads do not follow it.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Containers often set this, and then each child process would compile the package's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# If threads race to the first call of one of these, MKL gives one of them a result that is off by 1e-4.
for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
    function(torch.ones(1))


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="Stop if neither a GPU nor the emulator can run")


def pytest_configure(config):
    if config.getoption("--require-gpu") and (missing := gpu._missing()):
        raise pytest.UsageError(f"the GPU's tests would be skipped, since they need {missing}")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_portability.py")


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk all that torch, transformers and Numba have imported."""
    gc.freeze()


def pytest_sessionfinish():
    """Otherwise nanobind, which lief uses, reports its frozen objects as leaks."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint. It is shared: to change one, use `folder`."""

    @functools.cache
    def get(variant="llama", **options):
        return write_checkpoint(tmp_path_factory.mktemp(variant), variant, **options)

    return get


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """The same for Whisper."""
    return functools.cache(lambda **options: write_whisper(tmp_path_factory.mktemp("whisper"), **options))


@pytest.fixture(scope="session")
def tiny():
    with Transcriber(TINY, draft=None, prefix_cache=False) as transcriber:
        yield transcriber


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


@pytest.fixture
def llm(checkpoint):
    with LLM(checkpoint("llama"), draft=None) as llm:
        yield llm


@pytest.fixture(scope="session")
def smol():
    with LLM(SMOL, draft=None, prefix_cache=False) as llm:
        yield llm


@pytest.fixture(autouse=True)
def no_hidden_failures(caplog):
    """The engine survives a failed step or drafter and logs it. A test that expects one clears the log."""
    yield
    assert [record.exc_info for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps its first precision for the whole process, and refuses another."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
