"""T5, BART and Marian through `LLM` and the other front ends."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers

from sametoken import LLM, Prompt, SametokenError, SamplingParams
from sametoken.engine.encoder_runner import TextEncoderRunner
from sametoken.models.layers import RelativeBias
from tests.support.checkpoints import BOS, EOS, SEQ2SEQ_VARIANTS, VOCAB_SIZE, build_model, edit_json, edit_tensors
from tests.support.engines import alone, assert_idle, exactly, random_prompt, vary
from tests.support.server import serving

PROMPTS = [random_prompt(length, length) for length in (1, 17, 150)]
TEXTS = ["translate English to German: The house is small.", "summarize: " + "The rain fell all day on the town. " * 16]


def load_oracle(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def oracle_logprobs(oracle, prompt, output):
    return oracle(torch.tensor([prompt]), decoder_input_ids=torch.tensor([output])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("variant", SEQ2SEQ_VARIANTS)
def test_every_log_probability_agrees_with_transformers_and_follows_new_weights(checkpoint, variant, caplog):
    output, oracle = random_prompt(140, 5), load_oracle(checkpoint(variant))
    with LLM(checkpoint(variant, noise=0.08)) as llm, LLM(checkpoint(variant)) as fresh:
        before = llm.score(PROMPTS, [output] * 3, top_logprobs=VOCAB_SIZE)
        llm.load_weights(build_model(variant).state_dict())
        scores = llm.score(PROMPTS, [output] * 3, top_logprobs=VOCAB_SIZE)
        assert before != scores == fresh.score(PROMPTS, [output] * 3, top_logprobs=VOCAB_SIZE)
    assert "no use for" not in caplog.text
    for prompt, score in zip(PROMPTS, scores, strict=True):
        ours = torch.tensor([[row[token] for token in range(VOCAB_SIZE)] for row in score.top_logprobs])
        assert (ours - oracle_logprobs(oracle, prompt, [BOS, *output[:-1]])).abs().max() < 1e-4
        assert score.prompt_token_ids == prompt


@pytest.mark.parametrize("is_encoder", [False, True])
def test_t5s_buckets_are_transformers_at_every_distance(is_encoder):
    offsets = torch.arange(-300, 300)
    expected = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket(offsets, is_encoder, 32, 128)
    assert list(map(RelativeBias("", 1, 32, 128, is_encoder).bucket, offsets.tolist())) == expected.tolist()


def test_a_real_model_gives_transformers_text():
    model = "google/flan-t5-small"
    oracle, tokenizer = load_oracle(model), transformers.AutoTokenizer.from_pretrained(model)
    with LLM(model) as llm:
        for num_beams in (1, 3):
            completions = llm.generate(TEXTS, SamplingParams(max_tokens=16, num_beams=num_beams))
            for text, ours in zip(TEXTS, completions, strict=True):
                (ids,) = oracle.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=16, num_beams=num_beams)
                assert (ours.token_ids, ours.text) == (
                    ids[1:].tolist(),
                    tokenizer.decode(ids, skip_special_tokens=True),
                )
        assert "".join(each.text for each in llm.stream(TEXTS[0])) == llm.generate(TEXTS[0])[0].text
        assert llm.score(TEXTS[0], completions[0].text)[0].logprobs == completions[0].logprobs[:-1]


@pytest.mark.parametrize("num_beams", [1, 3])
def test_forced_first_and_last_tokens_and_bad_words_are_honoured(checkpoint, tmp_path, num_beams):
    folder = shutil.copytree(checkpoint("bart"), tmp_path / "model")
    params = SamplingParams(max_tokens=9, num_beams=num_beams)
    with LLM(folder) as llm:
        (free,), fingerprint = llm.generate(PROMPTS[1], params), llm.fingerprint
    edit_json(folder / "generation_config.json", forced_bos_token_id=7, bad_words_ids=[[free.token_ids[1]], [EOS]])
    oracle = load_oracle(folder)
    with LLM(folder, draft="self", draft_tokens=3) as llm:
        assert llm.fingerprint != fingerprint
        for first in (None, 8):
            (ours,) = llm.generate(
                PROMPTS[1], SamplingParams(max_tokens=9, num_beams=num_beams, forced_bos_token_id=first)
            )
            options = {"max_new_tokens": 10, "num_beams": num_beams, "forced_bos_token_id": first or 7}
            theirs = oracle.generate(
                torch.tensor(PROMPTS[1:2]), **options, return_dict_in_generate=True, output_scores=True
            )
            assert [BOS, first or 7, *ours.token_ids] == theirs.sequences[0].tolist()
            assert (ours.token_ids[-1], ours.finish_reason) == (EOS, "length")
            assert num_beams == 1 or ours.beam_score == pytest.approx(theirs.sequences_scores.item(), abs=1e-4)


def test_equal_inputs_are_encoded_once_and_short_ones_in_one_pass(checkpoint):
    params = [exactly(4, n=3, temperature=1, seed=0), exactly(4, num_beams=3), exactly(4), exactly(4)]
    with (
        LLM(checkpoint("t5")) as llm,
        mock.patch.object(TextEncoderRunner, "run", autospec=True, side_effect=TextEncoderRunner.run) as run,
    ):
        llm.generate([PROMPTS[1], PROMPTS[1], PROMPTS[2], PROMPTS[1]], params)
        llm.generate(PROMPTS[2], exactly(4))
        assert_idle(llm)
    assert [[text.token_ids for text, _ in call.args[1]] for call in run.call_args_list] == [PROMPTS[1:]]


def test_lookup_copies_from_the_encoders_input():
    text = "Repeat this sentence: The committee met on Tuesday in the old library to discuss the harbour bridge."
    with LLM("google/flan-t5-small", draft="lookup", draft_tokens=4, prefix_cache=False) as llm:
        (completion,) = llm.generate(text)
        assert [completion] == alone(llm, [text], SamplingParams())
    assert completion.stats.accepted >= 4


def test_what_an_encoder_decoder_cannot_do_is_refused_by_name(checkpoint):
    with LLM(checkpoint("bart")) as llm, vary(llm, cache_tokens=160) as small:
        assert len(llm.generate(random_prompt(256), exactly(300))[0].token_ids) == 255
        for call, message in [
            (lambda: llm.generate(random_prompt(257)), "257 tokens, and the encoder reads at most 256"),
            (lambda: small.generate(PROMPTS[2], exactly(2)), "could outgrow the whole cache"),
            (lambda: llm.generate(Prompt([5], position_ids=[3])), "position_ids are not supported"),
            (lambda: llm.score(PROMPTS[1]), "no log-probabilities for its prompt"),
            (llm.conversation, "cannot hold a conversation"),
            (lambda: LLM(checkpoint("bart"), draft=checkpoint("llama")), "the target reads text through an encoder"),
        ]:
            with pytest.raises(SametokenError, match=message):
                call()


def test_copies_of_a_shared_embedding_must_agree(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("t5"), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.update({"encoder.embed_tokens.weight": tensors["shared.weight"] + 1}))
    with pytest.raises(SametokenError, match="different values"):
        LLM(folder)


def test_the_command_line_the_server_and_jobs_give_the_same_beams(checkpoint, run, tmp_path):
    folder, flags = checkpoint("marian"), ("--max-tokens", 6, "--num-beams", 3, "--early-stopping", "never")
    settings = {"num_beams": 3, "early_stopping": "never"}
    with LLM(folder) as llm:
        best, second = llm.generate("the rat", SamplingParams(max_tokens=6, n=2, **settings))
    assert run("generate", folder, "the rat", *flags).out == f">>> the rat\n{best.text}\n\n"
    (tmp_path / "in.txt").write_text("the rat\n")
    assert run("batch", folder, tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", *flags).code == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == best.token_ids
    assert run("verify", folder, "--max-tokens", 20).code == 0
    with serving(folder) as server:
        reply = server.client.completions.create(model="m", prompt="the rat", max_tokens=6, n=2, extra_body=settings)
        assert [choice.text for choice in reply.choices] == [best.text, second.text]
        assert reply.usage.prompt_tokens == len(best.prompt_token_ids)
        for body in ({"stream": True}, {"temperature": 0.5}):
            status, text = server.fetch("/v1/completions", {"prompt": "a", **settings, **body})
            assert (status, "num_beams does not work with" in text) == (400, True)
        assert "16 at most" in server.fetch("/v1/completions", {"prompt": "a", "num_beams": 17})[1]
        server.wait_until_idle()
