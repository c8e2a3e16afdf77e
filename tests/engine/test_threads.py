"""Many callers, interrupts, abandoned streams, forks and closing."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sametoken import LLM, SametokenError
from tests.support.engines import alone, assert_idle, exactly, random_prompt, record_spans

PROMPT = random_prompt(20)


@pytest.fixture
def drafted(checkpoint):
    with LLM(checkpoint("llama"), draft=checkpoint("llama", noise=0.08)) as llm:
        yield llm


def slow_down(llm):
    return record_spans(llm, lambda spans: time.sleep(0.01))


def test_threads_share_batches_and_get_their_own_answers(drafted):
    prompts, params = [random_prompt(5 + i, i) for i in range(16)], exactly(20, temperature=1, seed=0)
    passes = slow_down(drafted)

    def call(prompt):
        return (
            drafted.generate(prompt, params)[0]
            if len(prompt) % 2
            else list(drafted.stream(prompt, params))[-1].completion
        )

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, prompts)) == alone(drafted, prompts, params)
    assert max(map(len, passes)) > 1
    assert_idle(drafted)


@pytest.mark.parametrize("how", ["closed", "dropped", "never read"])
def test_an_abandoned_stream_frees_its_pages(drafted, how):
    slow_down(drafted)
    stream = drafted.stream(PROMPT, exactly(230, n=3))
    if how != "never read":
        next(stream)
    if how == "closed":
        stream.close()
    else:
        del stream
    assert_idle(drafted)
    assert drafted.generate(PROMPT, exactly(9)) == alone(drafted, [PROMPT], exactly(9))


def test_ctrl_c_cancels_running_and_waiting_requests(drafted):
    def interrupt(spans):
        time.sleep(0.01)
        if len(passes) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    passes = record_spans(drafted, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        drafted.generate([PROMPT] * 100, exactly(200))
    signal.signal(signal.SIGINT, previous)
    assert_idle(drafted)
    assert drafted.generate(PROMPT, exactly(9)) == alone(drafted, [PROMPT], exactly(9))


def test_closing_ends_requests_under_way_and_refuses_new_ones(llm):
    slow_down(llm)
    stream = llm.stream(PROMPT, exactly(230))
    next(stream)
    llm.close()
    llm.close()
    assert list(stream)[-1].completion.error == "the model is closed"
    with pytest.raises(SametokenError, match="closed"):
        llm.generate(PROMPT)


def test_a_dropped_llm_leaves_no_thread_but_outlives_its_stream(checkpoint):
    before = set(threading.enumerate())
    stream = LLM(checkpoint("llama"), threads=3).stream(PROMPT, exactly(9))
    gc.collect()
    assert list(stream)[-1].completion.finish_reason == "length"
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before


def test_a_forked_child_can_generate(llm):
    expected = llm.generate(PROMPT, exactly(9))
    assert_idle(llm)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(llm.generate(PROMPT, exactly(9))), daemon=True)
    child.start()
    assert receiver.poll(60)
    assert receiver.recv() == expected
    child.join()


def test_a_forked_childs_first_calls_may_come_from_many_threads(llm, monkeypatch):
    expected, start = llm.generate(PROMPT, exactly(9)), threading.Thread.start
    assert_idle(llm)

    def in_child():
        def slow_start(thread):  # it holds open the moment in which two callers could both start an engine
            if thread.name == "sametoken-engine":
                started.append(thread)
                time.sleep(0.2)
            start(thread)

        started, getpid = [], os.getpid
        monkeypatch.setattr(threading.Thread, "start", slow_start)
        monkeypatch.setattr(os, "getpid", lambda: time.sleep(0.05) or getpid())
        with ThreadPoolExecutor(8) as pool:
            sender.send((list(pool.map(lambda _: llm.generate(PROMPT, exactly(9)), range(8))), len(started)))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (child := context.Process(target=in_child, daemon=True)).start()
    assert receiver.poll(60)
    assert receiver.recv() == ([expected] * 8, 1)
    child.join()


def test_a_request_that_cannot_start_fails_alone(llm, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("sametoken.engine.request.SequenceSampler", lambda *arguments: 1 / 0)
        assert "ZeroDivisionError" in llm.generate(PROMPT, exactly(2))[0].error
    assert llm.generate(PROMPT, exactly(2))[0].error is None
    caplog.clear()


def test_a_cancelled_request_does_not_hold_up_new_weights(llm):
    passes, stream = slow_down(llm), llm.stream(PROMPT, exactly(200))
    next(stream)
    threading.Timer(0.1, stream.close).start()
    llm.load_weights({})
    assert len(passes) < 200
