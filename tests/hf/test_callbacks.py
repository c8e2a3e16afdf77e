"""A caller's processors, criteria, `prefix_allowed_tokens_fn` and streamer get what transformers gives them."""

import dataclasses

import pytest
import torch
import transformers

from sametoken import hf
from sametoken.engine.model_runner import ModelRunner
from sametoken.engine.scheduler import Scheduler
from sametoken.runtime.loaded_models import LoadedModels
from tests.support.batches import padded
from tests.support.checkpoints import EOS, build_model
from tests.support.engines import random_prompt
from tests.support.whisper import build_whisper, features, noise

pytestmark = pytest.mark.filterwarnings("ignore:sametoken runs each row alone")
ROWS = [random_prompt(3), random_prompt(11, 1), [5, 6, 7, 5, 6, 7, 5]]
KEPT = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
WHERE = pytest.mark.parametrize("is_native", [True, False], ids=["native", "fallback"])


def prepared(model, is_native=True):
    if not is_native:
        model.get_output_embeddings().register_forward_hook(lambda *_: None)
    return model.float()


class Callbacks:
    """All four kinds, which write to one log. Each depends on a row's number and on the padded width."""

    def __init__(self):
        self.log, self.first_scores, self._width = [], None, None

    def arguments(self, *, streams):
        own = {"logits_processor": [self.process], "stopping_criteria": [self.stop]}
        return own | {"prefix_allowed_tokens_fn": self.allow} | ({"streamer": self} if streams else {})

    def process(self, ids, scores):
        self.log.append(("process", ids.tolist(), tuple(scores.shape)))
        if self._width is None:
            self._width, self.first_scores = ids.shape[1], scores.clone()
        scores[range(len(ids)), torch.arange(len(ids)) % 200 + 30] += 1
        return scores

    def stop(self, ids, scores, **_):
        self.log.append(("stop", ids.tolist(), scores and len(scores)))
        return (torch.arange(len(ids)) == 1) & (ids[:, self._width :].shape[1] == 3)

    def allow(self, row, ids):
        self.log.append(("allow", row, ids.tolist()))
        return list(range(10 + row % 20, 250))

    def put(self, ids):
        self.log.append(("put", ids.tolist()))

    def end(self):
        self.log.append("end")


def assert_called_as_in_transformers(model, inputs, options, **own):
    ours, theirs, streams = Callbacks(), Callbacks(), "num_beams" not in options
    result = hf.generate(model, **inputs, **options, **ours.arguments(streams=streams), **own)
    expected = model.generate(**inputs, **options, **theirs.arguments(streams=streams))
    assert ours.log == theirs.log
    torch.testing.assert_close(ours.first_scores, theirs.first_scores, atol=1e-3, rtol=0)
    assert torch.equal(*(each if torch.is_tensor(each) else each.sequences for each in (result, expected)))


@WHERE
@pytest.mark.parametrize("variant", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "min_new_tokens": 2, **KEPT},
        {"do_sample": True, "top_k": 1, "temperature": 0.5, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.3, **KEPT},
        {"num_beams": 2, "eos_token_id": list(range(EOS, 301, 3)), "early_stopping": True},
    ],
    ids=["greedy", "samples", "beams", "beams that end"],
)
def test_callbacks_get_transformers_rows_order_and_number_of_calls(variant, options, is_native):
    model, options = prepared(build_model(variant), is_native), {"max_new_tokens": 6, "pad_token_id": 2, **options}
    assistance = {"assistant_model": build_model(variant, noise=0.05), "num_assistant_tokens": 3}
    for own in ({}, assistance) if is_native else ({},):
        assert_called_as_in_transformers(model, padded(ROWS), options, fallback=not is_native, **own)


@WHERE
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"no_speech_threshold": 0.5, "logprob_threshold": -99.0}])
def test_whispers_callbacks_get_transformers_rows(options, is_native):
    model, inputs = (
        prepared(build_whisper(), is_native),
        {"input_features": features([noise(1.2, s) for s in range(3)])},
    )
    options = {"max_new_tokens": 5, "temperature": (0.0,), "force_unique_generate_call": True, **options}
    own = {"assistant_model": build_whisper(noise=0.05), "num_assistant_tokens": 2, "fallback": not is_native}
    assert_called_as_in_transformers(model, inputs, options, **own)


def test_callbacks_get_the_whole_batch_through_custom_generate():
    model, ours, theirs = prepared(build_model("llama")), Callbacks(), Callbacks()
    options = {**padded(ROWS), "max_new_tokens": 5, "pad_token_id": 2}
    model.generate(**options, **ours.arguments(streams=False), custom_generate=hf.decode)
    model.generate(**options, **theirs.arguments(streams=False))
    assert ours.log == theirs.log


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_batch_beyond_the_engines_limits_is_still_one_batch(options):
    inputs = padded([random_prompt(2 + row % 9, row) for row in range(150)])
    assert_called_as_in_transformers(
        prepared(build_model("llama")), inputs, {"max_new_tokens": 4, "pad_token_id": 2, **options}
    )


def test_one_of_transformers_own_processors_counts_the_padded_width_if_the_caller_made_it():
    model, options = prepared(build_model("llama")), {"max_new_tokens": 6, "sequence_bias": [[[EOS], 99.0]]}
    for processor in (
        transformers.MinNewTokensLengthLogitsProcessor(11, 3, EOS),
        transformers.SuppressTokensAtBeginLogitsProcessor([EOS], 12),
    ):
        arguments = {**padded(ROWS), **options, "logits_processor": [processor]}
        assert torch.equal(hf.generate(model, **arguments), model.generate(**arguments))


def unchanged(ids, scores):
    return scores


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen3.5", "t5"])
@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "top_p": 0.9, "seed": 1, "num_assistant_tokens": 3}, {"num_beams": 3, "length_penalty": 0.7}],
    ids=["sampled", "beams"],
)
def test_row_wise_callbacks_change_no_bit_even_if_the_cache_is_too_small_for_the_batch(variant, options, monkeypatch):
    model, rows = build_model(variant), [random_prompt(length, length) for length in (20, 41, 9, 33, 27, 38)]
    options = {**options, **KEPT, "max_new_tokens": 20, "pad_token_id": 2, "no_repeat_ngram_size": 2}
    options |= {"eos_token_id": list(range(EOS, 301, 40)), "assistant_model": build_model(variant, noise=0.03)}
    alone = [hf.generate(model, torch.tensor([row]), **options) for row in rows]

    def assert_each_row_is_as_alone():
        batch = hf.generate(model, **padded(rows, "middle"), logits_processor=[unchanged], **options)
        width = options.get("num_beams", 1)
        for index, (row, own) in enumerate(zip(rows, alone, strict=True)):
            starts = (1, 1) if model.config.is_encoder_decoder else (41, len(row))
            tokens, count = own.sequences[0, starts[1] :], len(own.logits)
            assert torch.equal(batch.sequences[index, starts[0] :][: len(tokens)], tokens)
            for name in ("scores", "logits"):
                ours = torch.stack(batch[name])[:count, index * width : (index + 1) * width]
                assert torch.equal(ours, torch.stack(own[name]))
            assert width == 1 or batch.sequences_scores[index] == own.sequences_scores[0]

    assert_each_row_is_as_alone()
    preempted, preempt, build = [], Scheduler._preempt, LoadedModels.build_core
    monkeypatch.setattr(Scheduler, "_preempt", lambda *args: preempted.append(preempt(*args)))
    monkeypatch.setattr(LoadedModels, "build_core", lambda models, pages: build(small(models)))
    hf.converted._converted[model].idle_cores.clear()
    assert_each_row_is_as_alone()
    assert preempted


def small(models):
    return dataclasses.replace(models, config=dataclasses.replace(models.config, cache_tokens=208, max_num_seqs=4))


@pytest.mark.parametrize("num_rows", [1, 3])
def test_an_assistant_saves_passes_and_no_callback_sees_a_draft(num_rows, monkeypatch):
    model, passes, run = prepared(build_model("llama")), [], ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda *args: passes.append(not args[0]._target) or run(*args))
    own = {"assistant_model": model, "num_assistant_tokens": 4}
    callbacks = {"logits_processor": [lambda ids, scores: widths.append(ids.shape[1]) or scores]}
    widths, inputs = [], padded(ROWS[:num_rows])
    hf.generate(model, **inputs, max_new_tokens=21, eos_token_id=None, **own, **callbacks)
    assert widths == list(range(widths[0], widths[0] + 21))
    assert sum(passes) == 5


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_the_end_of_the_context_stops_only_its_own_row(options):
    model, options = build_model("llama"), {"max_new_tokens": 9, "eos_token_id": None, "pad_token_id": 2, **options}
    inputs = padded([[5], random_prompt(250)])
    with pytest.warns(UserWarning, match=r"rows \[1\] stopped at the end of the model's context"):
        ours, plain = (hf.generate(model, **inputs, **options, logits_processor=each) for each in ([unchanged], []))
    assert torch.equal(ours[0], plain[0])
    assert torch.equal(ours[1, :256], plain[1, :256])


def test_rows_that_take_turns_in_the_fallback_do_not_share_their_rotary_frequencies():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    model, lengths = build_model("llama", rope_parameters=rope).float(), []
    rotary = model.model.rotary_emb
    rotary.original_max_seq_len = rotary.max_seq_len_cached = 8
    rotary.register_forward_hook(lambda *_: lengths.append(int(rotary.max_seq_len_cached)))
    hf.generate(model, **padded([random_prompt(60), random_prompt(12)]), max_new_tokens=3, eos_token_id=None)
    assert sorted(lengths) == [12, 13, 14, 60, 61, 62]
