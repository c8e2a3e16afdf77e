"""The work of a server's start."""

import gc

import pydantic
import pytest

from sametoken.entrypoints.server import listening, workers
from sametoken.loader.gguf.container import GgufFile
from tests.support.calls import count_calls
from tests.support.gguf_files import write_gguf


@pytest.fixture
def start(run, monkeypatch, tmp_path):
    """Runs `serve` until it would listen."""
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(workers, "share_heaps", lambda: None)
    monkeypatch.setattr(listening, "serve", lambda *_: None)
    file = write_gguf(tmp_path / "model.gguf", "llama")
    return lambda: run("serve", file, "--port", 0)[0]


def test_a_start_reads_the_models_header_once(start, monkeypatch):
    calls = count_calls(monkeypatch, GgufFile, "__init__")
    assert (start(), len(calls)) == (0, 1)


def test_a_start_does_not_wait_for_the_description_of_the_routes(start, monkeypatch):
    calls = count_calls(monkeypatch, pydantic.json_schema.GenerateJsonSchema, "generate")
    assert (start(), len(calls)) == (0, 0)
