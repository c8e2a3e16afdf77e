"""Encoder-decoders and beam search in the drop-in."""

import pytest
import torch
import transformers

from sametoken import LLM, SametokenError, hf
from tests.support.batches import padded
from tests.support.checkpoints import EOS, SEQ2SEQ_VARIANTS, build_model
from tests.support.engines import exactly, random_prompt

ROWS = [random_prompt(length, length) for length in (4, 19, 9)]
SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
NATIVE = {"fallback": False}


@pytest.mark.parametrize("variant", SEQ2SEQ_VARIANTS)
def test_a_padded_batch_with_an_assistant_equals_transformers(variant):
    model, assistant = build_model(variant).float(), build_model(variant, noise=0.05)
    for options in ({}, {"num_beams": 3, "no_repeat_ngram_size": 2}, {"encoder_repetition_penalty": 3.0}):
        options |= {"max_new_tokens": 10, "min_new_tokens": 10, "forced_bos_token_id": 7}
        ours = hf.generate(model, **padded(ROWS, "middle"), assistant_model=assistant, **options, **NATIVE)
        assert ours.tolist() == [model.generate(torch.tensor([row]), **options)[0].tolist() for row in ROWS]


@pytest.mark.parametrize("variant", ["t5", "bart"])
def test_attentions_and_hidden_states_have_transformers_shapes_and_values(variant):
    model, inputs = build_model(variant).float(), padded(ROWS, "right")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_attentions": True, "output_hidden_states": True}
    ours = hf.generate(model, **inputs, **options, **SCORES, **NATIVE)
    model.set_attn_implementation("eager")
    theirs, real = model.generate(**inputs, **options, **SCORES), inputs["attention_mask"].bool()
    assert type(ours) is type(theirs)
    for name in ("scores", "logits", "decoder_hidden_states", "decoder_attentions", "cross_attentions"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)
    for name, axis in (("encoder_hidden_states", 1), ("encoder_attentions", 2)):
        for a, b in zip(ours[name], theirs[name], strict=True):
            torch.testing.assert_close(a.transpose(1, axis)[real], b.transpose(1, axis)[real], atol=1e-4, rtol=1e-4)


def test_decoder_prompts_and_unmasked_pads_are_read_as_in_transformers():
    model, ids = build_model("bart").float(), padded(ROWS, "right", 300)["input_ids"]
    for options in (
        {},
        {"decoder_input_ids": torch.tensor([[0, 9, 8]] * 3)},
        {"decoder_input_ids": torch.tensor([[9]] * 3)},
    ):
        assert torch.equal(
            hf.generate(model, ids, max_new_tokens=5, **options), model.generate(ids, max_new_tokens=5, **options)
        )
    samples = hf.generate(model, ids, max_new_tokens=5, do_sample=True, num_return_sequences=2, seed=0)
    assert len({tuple(row) for row in samples.tolist()}) == 6
    assert torch.equal(
        samples[2:4], hf.generate(model, ids[1:2], max_new_tokens=5, do_sample=True, num_return_sequences=2, seed=0)
    )
    with pytest.raises(SametokenError, match="row 0: it has 257 tokens, and the encoder reads at most 256"):
        hf.generate(model, torch.tensor([random_prompt(257)]))


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.filterwarnings("ignore:sametoken runs each row alone")
def test_each_rows_decoder_prompt_gets_a_start_token_as_it_would_alone(is_hooked, num_beams):
    model, options = build_model("t5").float(), {"max_new_tokens": 4, "eos_token_id": None, "num_beams": num_beams}
    if is_hooked:
        model.lm_head.register_forward_hook(lambda *_: None)
    for starts in ([[9], [8, 7, 6], [5, 4]], [[0, 9], [8, 9], [0]]):
        decoder = {f"decoder_{name}": rows for name, rows in padded(starts, "left", 0).items()}
        ours = hf.generate(model, **padded(ROWS), **decoder, **options)[:, -4:]
        for row, start, tokens in zip(ROWS, starts, ours, strict=True):
            theirs = model.generate(torch.tensor([row]), decoder_input_ids=torch.tensor([start]), **options)
            assert torch.equal(tokens, theirs[0, -4:])


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("variant", ["llama", "t5"])
@pytest.mark.filterwarnings("ignore:sametoken runs each row alone")
def test_beams_come_back_with_transformers_scores_and_indices(variant, is_hooked):
    model, inputs = build_model(variant).float(), padded(ROWS)
    if is_hooked:
        model.lm_head.register_forward_hook(lambda *_: None)
    options = {"max_new_tokens": 9, "num_beams": 4, "num_return_sequences": 2, "length_penalty": 0.7, **SCORES}
    options |= {"eos_token_id": list(range(EOS, 301, 12)), "pad_token_id": 0}
    options["prefix_allowed_tokens_fn"] = lambda row, ids: list(range(20 * row, 301))
    ours, theirs = hf.generate(model, **inputs, **options, fallback=is_hooked), model.generate(**inputs, **options)
    assert type(ours) is type(theirs)
    assert (ours.beam_indices == -1).any()
    for name in ("sequences", "beam_indices", "sequences_scores"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=0)
    steps = [model.compute_transition_scores(each.sequences, each.scores, each.beam_indices) for each in (ours, theirs)]
    torch.testing.assert_close(*steps, atol=1e-4, rtol=0)


def test_quantize_and_threads_give_the_bits_of_an_llm_with_those_settings(checkpoint):
    model, options = build_model("flan-t5"), {"max_new_tokens": 6, "min_new_tokens": 6, **SCORES}

    def logits(**settings):
        return torch.stack(hf.generate(model, **padded(ROWS), **options, **settings).logits, 1)

    exact, rounded = logits(), logits(quantize="int8", threads=1)
    assert not torch.equal(exact, rounded)
    assert torch.equal(logits(quantize="int8", threads=3), rounded)
    with LLM(checkpoint("flan-t5"), quantize="int8") as llm:
        (completion,) = llm.generate(ROWS[0], exactly(1))
    assert rounded[0, 0].log_softmax(-1).max().item() == pytest.approx(completion.logprobs[0], abs=1e-5)
    model.decoder.block[0].layer[0].SelfAttention.q.weight.data += 0.1
    assert not torch.equal(logits(quantize="int8"), rounded)


def test_a_pipeline_runs_on_the_engine(checkpoint):
    pipe = transformers.pipeline("text-generation", checkpoint("llama"), dtype=torch.float32)
    pipe.tokenizer.pad_token, pipe.tokenizer.padding_side = "</s>", "right"
    texts, options = ["a", "the rest of the others"], {"max_new_tokens": 8, "do_sample": False}
    expected = [pipe(text, **options) for text in texts]
    assert pipe(texts, batch_size=2, custom_generate=hf.decode, threads=1, fallback=False, **options) == expected
    assert pipe.model in hf.converted._converted
