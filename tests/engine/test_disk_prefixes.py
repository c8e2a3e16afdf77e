"""Pages and snapshots that outlive their engine."""

import errno
import multiprocessing
import sys
import threading
from dataclasses import replace
from unittest import mock

import pytest

from sametoken import LLM
from sametoken.engine import disk_prefixes
from sametoken.engine.output_processor import to_completion
from sametoken.utils.disk_store import DiskStore
from tests.support.disk import entries
from tests.support.engines import alone, assert_idle, exactly, random_prompt, vary

SYSTEM, PARAMS = random_prompt(100), exactly(6, top_logprobs=2)


@pytest.fixture
def llm(checkpoint, tmp_path):
    with LLM(checkpoint("llama"), draft=None, disk_cache=tmp_path) as llm:
        yield llm


def restarted(llm, **options):
    return vary(llm, **{"disk_store": llm._engine.models.disk_store, **options})


def cached_tokens(llm, prompt, salt=b"", **options):
    with restarted(llm, **options) as again:
        (request,) = again._engine.prompt_requests([prompt], PARAMS)
        (completion,) = again._engine.complete([replace(request, cache_salt=salt)])
        assert_idle(again)
    assert [completion] == alone(llm, [prompt], PARAMS)
    return completion.stats.cached_tokens


@pytest.mark.parametrize(
    ("variant", "options", "expected"),
    [
        ("llama", {"kv_dtype": "int8"}, [0, 96, 96]),
        ("mistral", {"kv_dtype": "float16"}, [0, 96, 96]),
        ("gemma4", {"max_num_batched_tokens": 7}, [0, 96, 96]),
        ("qwen3.5", {}, [0, 0, 96]),  # the second prompt shows where a snapshot is of use
        ("granite-hybrid", {}, [0, 0, 96]),
    ],
    ids=str,
)
def test_a_system_prompt_survives_a_restart(checkpoint, tmp_path, variant, options, expected):
    with LLM(checkpoint(variant), disk_cache=tmp_path, **options) as llm:
        assert [cached_tokens(llm, SYSTEM + random_prompt(50, seed)) for seed in (1, 2, 3)] == expected


def test_users_never_find_each_others_pages(llm):
    salts = [b"one", b"two", b"", b"one", b""]
    assert [cached_tokens(llm, SYSTEM, salt) for salt in salts] == [0, 0, 0, 96, 96]


def test_no_page_is_read_or_written_without_the_prefix_cache_or_by_a_variant(llm, tmp_path):
    for options in ({"prefix_cache": False}, {"disk_store": None}):
        cached_tokens(llm, SYSTEM, **options)
    assert len(entries(tmp_path)) == 2
    cached_tokens(llm, SYSTEM)
    assert [cached_tokens(llm, SYSTEM, **each) for each in ({"prefix_cache": False}, {"disk_store": None})] == [0, 0]


def test_a_prompts_first_pages_are_evicted_last_even_if_only_memory_served_them(llm, tmp_path):
    with restarted(llm) as first:
        first.generate([SYSTEM], PARAMS)
    store = DiskStore(tmp_path / "small", int(entries(tmp_path)[-2].stat().st_size * 8.5))
    with restarted(llm, disk_store=store) as running:
        for prompt in (SYSTEM, random_prompt(33, 1), SYSTEM, random_prompt(65, 2)):
            running.generate([prompt], PARAMS)
            running._engine.client.call(lambda core: core.runner.disk._writer.submit(int).result())
    assert cached_tokens(llm, SYSTEM, disk_store=store) == 64


def test_others_go_on_while_a_prefix_is_read(llm, monkeypatch):
    cached_tokens(llm, SYSTEM)
    monkeypatch.setattr(disk_prefixes, "_READ_SECONDS", 0)
    store = llm._engine.models.disk_store
    with restarted(llm) as again, mock.patch.object(store, "read", side_effect=store.read) as read:
        running, late = again._engine.prompt_requests([[5, 6], SYSTEM], [exactly(30), PARAMS])

        def drive(core):
            outputs, reads = core.add_requests([running]) + core.step() + core.add_requests([late]), []
            while core.has_work:
                outputs += core.step()
                reads.append(read.call_count)
            return outputs, reads

        outputs, reads = again._engine.client.call(drive)
    assert reads[:7] == [1, 2, 3, 4, 5, 6, 6]
    assert (outputs[0].request, outputs[0].stats.cached_tokens) == (late, 96)
    assert [to_completion(outputs[0])] == alone(llm, [SYSTEM], PARAMS)


def test_a_stalled_disk_holds_up_no_request_and_takes_little_memory(llm, monkeypatch):
    monkeypatch.setattr(disk_prefixes, "_MAX_UNWRITTEN_BYTES", 1)
    is_back, write = threading.Event(), DiskStore.write
    with mock.patch.object(DiskStore, "write", lambda *given: is_back.wait() and write(*given)), restarted(llm) as slow:
        try:
            assert slow.generate([SYSTEM], PARAMS) == alone(llm, [SYSTEM], PARAMS)
        finally:
            is_back.set()
    assert cached_tokens(llm, SYSTEM) == 16


def test_an_idle_engine_pauses_its_reading_too(llm, monkeypatch):
    cached_tokens(llm, SYSTEM)
    monkeypatch.setattr(disk_prefixes, "_IDLE_READ_SECONDS", 0)
    with restarted(llm) as again:
        requests = again._engine.prompt_requests([SYSTEM], PARAMS)
        outputs = again._engine.client.call(
            lambda core: core.add_requests(requests) + core.step() + core.abort(requests, "no")
        )
        assert [(each.error, each.tokens) for each in outputs] == [("no", ())]
        assert_idle(again)
    assert cached_tokens(llm, SYSTEM) == 96


def test_a_full_disk_is_not_tried_for_every_prompt(llm):
    with mock.patch("tempfile.mkstemp", side_effect=OSError(errno.ENOSPC, "full")) as create:
        assert cached_tokens(llm, SYSTEM) == 0
        num_tries = create.call_count
        assert (cached_tokens(llm, SYSTEM), create.call_count) == (0, num_tries)


@pytest.mark.parametrize("draft", ["self", "mtp"])
def test_a_draft_does_not_read_the_prompt_again_and_drafts_the_same(checkpoint, tmp_path, draft):
    def run():
        with restarted(llm) as again:
            runner = again._engine.client.call(lambda core: core.model_runners[1])
            with mock.patch.object(runner, "run", side_effect=runner.run) as forward:
                again.generate([SYSTEM], PARAMS)
        spans = [span for call in forward.call_args_list for span in call.args[0]]
        return spans[0].start, [span.token_ids[-1] for span in spans]

    with LLM(checkpoint("qwen3.5", mtp=True), draft=draft, draft_tokens=3, disk_cache=tmp_path) as llm:
        (first_start, first_tokens), (start, tokens) = run(), run()
    assert (first_start, start >= 80, tokens) == (0, True, first_tokens)


def test_a_drafts_pages_never_serve_a_target_with_the_same_weights(checkpoint, tmp_path):
    with LLM(checkpoint("llama"), draft="self", draft_tokens=3, disk_cache=tmp_path) as llm:
        llm.generate([SYSTEM], PARAMS)
    with LLM(checkpoint("llama"), quantize="int4", disk_cache=tmp_path) as llm:
        assert [cached_tokens(llm, SYSTEM) for _ in range(2)] == [0, 96]


def test_pages_bring_along_the_hidden_states_that_a_draft_head_reads(checkpoint, tmp_path):
    def first_inputs(**options):
        with restarted(llm, **options) as again:
            target, head = again._engine.client.call(lambda core: core.model_runners)
            target.hidden_states._rows[:], head.disk = float("nan"), None
            with mock.patch.object(head, "run", side_effect=head.run) as forward:
                (completion,) = again.generate([SYSTEM], PARAMS)
        table, indices = forward.call_args_list[0].args[0][0].inputs
        return completion.stats.cached_tokens, table[indices].tolist()

    with LLM(checkpoint("qwen3.5", mtp=True), draft="mtp", draft_tokens=3, disk_cache=tmp_path) as llm:
        cached_tokens(llm, SYSTEM, drafts=())  # these pages have none
        cold = first_inputs()
        assert (cold[0], first_inputs()) == (0, (80, cold[1]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_process_stores_its_pages(llm):
    llm.generate([random_prompt(40, 1)], PARAMS)
    process = multiprocessing.get_context("fork").Process(target=lambda: (llm.generate([SYSTEM], PARAMS), llm.close()))
    process.start()
    process.join()
    assert cached_tokens(llm, SYSTEM) == 96
