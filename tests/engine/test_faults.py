"""Whatever fails on the engine's thread, every caller gets an answer."""

import queue
import threading

import pytest

from sametoken import LLM, SametokenError
from sametoken.engine.core import EngineCore
from sametoken.engine.kv_cache import KVCacheManager
from sametoken.engine.request_state import RequestState
from sametoken.engine.scheduler import Scheduler
from tests.support.engines import assert_idle, exactly, random_prompt, record_spans

PROMPT = random_prompt(20)


class Panic(BaseException):
    """As a library written in Rust raises."""


def fail(*_, error=RuntimeError, **__):
    raise error("broken")


def answered(function):
    """Its result or its error. The wait has an end, so that a caller who hangs fails the test."""
    results = queue.SimpleQueue()

    def run():
        try:
            results.put(function())
        except SametokenError as error:
            results.put(error)

    threading.Thread(target=run, daemon=True).start()
    return results.get(timeout=20)


def errors(llm, count=1):
    return [each.error for each in answered(lambda: llm.generate([PROMPT] * count, exactly(3)))]


@pytest.fixture
def llm(checkpoint):
    with LLM(checkpoint(), draft=None, threads=1, max_num_seqs=2) as llm:
        yield llm


@pytest.mark.parametrize(("owner", "name"), [(EngineCore, "recover"), (Scheduler, "add")])
def test_an_engine_that_cannot_recover_fails_every_caller(llm, monkeypatch, caplog, owner, name):
    record_spans(llm, fail)
    monkeypatch.setattr(owner, name, fail)
    for _ in range(2):
        assert errors(llm, 5) == ["the engine failed and has stopped: RuntimeError('broken')"] * 5
    assert not llm._engine.client.is_alive
    assert "has stopped" in str(answered(lambda: llm.load_weights({})))
    caplog.clear()


def test_a_call_that_waits_for_an_engine_that_stops_gets_an_error(llm, monkeypatch, caplog):
    def before_pass(spans):
        if len(passes) == 1:
            is_posted.wait(20)
        elif passes:
            fail()

    client, is_posted, passes = llm._engine.client, threading.Event(), record_spans(llm, before_pass)
    monkeypatch.setattr(EngineCore, "recover", fail)
    stream = llm.stream(PROMPT, exactly(9))
    next(stream)
    waiting = client._start_call(lambda core: None, when_idle=True)
    is_posted.set()
    assert "has stopped" in str(waiting.exception(20))
    assert "has stopped" in list(stream)[-1].completion.error
    caplog.clear()


@pytest.mark.parametrize("error", [RuntimeError, Panic])
@pytest.mark.parametrize(
    ("owner", "name"), [(KVCacheManager, "reuse_prefix"), (RequestState, "add_token"), (RequestState, "take_outputs")]
)
def test_a_fault_anywhere_in_a_step_fails_only_requests_under_way(llm, monkeypatch, caplog, owner, name, error):
    expected = llm.generate(PROMPT, exactly(3))
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: fail(error=error))
        assert errors(llm) == [f"the engine failed: {error.__name__}('broken')"]
    assert_idle(llm)
    assert llm.generate(PROMPT, exactly(3)) == expected
    caplog.clear()


def test_an_observer_that_raises_fails_no_request(llm, caplog):
    llm._engine.client.on_finish = fail
    assert errors(llm, 3) == [None] * 3
    caplog.clear()
