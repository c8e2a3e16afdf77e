"""What a request leaves unset is the checkpoint's, and gives the tokens that transformers gives."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers

from sametoken import LLM, SametokenError, SamplingParams
from tests.support.checkpoints import EOS, edit_json
from tests.support.gguf_files import set_key, write_gguf
from tests.support.server import serving

PROMPT = [0, 7, 9, 7, 9, 40, 41, 42]
CHAT = [{"role": "user", "content": "Hello"}]
FEW_TOKENS = {"suppress_tokens": [*range(66), *range(72, 301)]}  # "a" to "f" are left


@pytest.fixture
def configured(checkpoint, tmp_path_factory):
    def make(variant="llama", *, config=None, **settings):
        folder = shutil.copytree(checkpoint(variant, **config or {}), tmp_path_factory.mktemp("model") / "model")
        edit_json(folder / "generation_config.json", without=["_from_model_config"], **settings)
        return folder

    return make


def theirs(folder, **options):
    is_seq2seq = json.loads((folder / "config.json").read_text()).get("is_encoder_decoder")
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    (ids,) = model.generate(torch.tensor([PROMPT]), tokenizer=tokenizer, **options).tolist()
    return ids[1 + (model.generation_config.forced_bos_token_id is not None) :] if is_seq2seq else ids[len(PROMPT) :]


def ours(folder, params=None, **options):
    with LLM(folder, draft="self", draft_tokens=3, threads=1, **options) as llm:
        return llm.generate(PROMPT, params)[0].token_ids


def settings_that_act(plain):
    """Each changes an output that was `plain`."""
    return {
        "suppress_tokens": {"suppress_tokens": [plain[1], 9999]},
        "begin_suppress_tokens": {"begin_suppress_tokens": [plain[0]]},
        "bad_words_ids": {"bad_words_ids": [plain[1:3], [plain[5]], [EOS]]},
        "repetition_penalty": {"repetition_penalty": 1.6},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 2},
        "num_beams": {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
        "beams with bans": {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "min_length": 12},
        "renormalize_logits": {"num_beams": 4, "renormalize_logits": True, "no_repeat_ngram_size": 2},
        "min_new_tokens": {"min_new_tokens": 9, "eos_token_id": [EOS, plain[2]]},
        "min_length": {"min_length": 15, "eos_token_id": [EOS, plain[2]]},
        "max_length": {"max_new_tokens": None, "max_length": 13},
        "forced_eos_token_id": {"max_new_tokens": 5, "forced_eos_token_id": EOS},
    }


@pytest.mark.parametrize("variant", ["llama", "bart"])
@pytest.mark.parametrize("name", settings_that_act(range(9)))
def test_a_checkpoints_setting_gives_transformers_tokens(configured, variant, name):
    base = {"max_new_tokens": 17, "suppress_tokens": [EOS, *range(12, 301)]}
    base |= {"forced_bos_token_id": 5} if variant == "bart" else {}
    plain = ours(configured(variant, **base))
    settings = base | settings_that_act(plain)[name]
    settings["suppress_tokens"] = sorted({*base["suppress_tokens"], *settings["suppress_tokens"]} - {EOS})
    folder = configured(variant, **settings)
    assert ours(folder) == theirs(folder)
    assert ours(folder) != ours(folder, SamplingParams(max_tokens=17), generation_config=False)


@pytest.mark.parametrize("variant", ["llama", "t5"])
def test_an_output_repeats_no_ngram_of_its_prompt(configured, variant):
    only_the_prompts = {"max_new_tokens": 8, "suppress_tokens": sorted(set(range(301)) - {7, 9, 41})}
    folder = configured(variant, **only_the_prompts, encoder_no_repeat_ngram_size=2)
    assert ours(folder) == theirs(folder)
    assert not {(7, 9), (9, 7)} & set(zip(ours(folder), ours(folder)[1:], strict=False))


@pytest.mark.parametrize("num_beams", [1, 3])
def test_the_checkpoints_stop_strings_end_an_output(configured, num_beams):
    settings = {**FEW_TOKENS, "max_new_tokens": 30, "num_beams": num_beams}
    with LLM(configured(**settings)) as llm:
        stop = llm.generate(PROMPT)[0].text[2:4]
    with LLM(folder := configured(**settings, stop_strings=[stop])) as llm:
        (completion,), (unstopped,) = llm.generate(PROMPT), llm.generate(PROMPT, SamplingParams(stop=()))
        assert completion.token_ids == theirs(folder)
        assert completion.text + stop == llm.detokenize(completion.token_ids)
        assert stop in unstopped.text


def test_config_json_counts_where_there_is_no_generation_config(configured):
    folder = configured()
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=1.7, top_k=50, max_length=20, do_sample=False)
    params = SamplingParams(max_tokens=30, temperature=1, seed=0)
    assert ours(folder, params) == ours(configured(), dataclasses.replace(params, repetition_penalty=1.7))
    assert len(ours(folder, SamplingParams(ignore_eos=True))) == 256 - len(PROMPT)


def test_the_library_is_greedy_until_asked_to_sample_and_then_takes_the_cuts(configured):
    folder, plain = configured(do_sample=True, temperature=0.6, top_k=5, top_p=0.8, min_p=0.1), configured()
    greedy, sampled = SamplingParams(max_tokens=20), SamplingParams(max_tokens=20, temperature=1.5, seed=0)
    assert ours(folder, greedy) == ours(plain, greedy)
    assert ours(folder, sampled) == ours(plain, dataclasses.replace(sampled, top_k=5, top_p=0.8, min_p=0.1))
    assert ours(folder, sampled) != ours(plain, sampled)
    assert ours(folder, dataclasses.replace(sampled, top_k=0, top_p=1, min_p=0)) == ours(plain, sampled)
    assert ours(folder, sampled, generation_config=False) == ours(plain, sampled)


def test_a_gguf_files_settings_count(tmp_path):
    def edit(writer):
        set_key(writer, "general.sampling.top_k", 3)
        set_key(writer, "general.sampling.penalty_repeat", 1.3)

    plain, own = write_gguf(tmp_path / "a.gguf", "llama"), write_gguf(tmp_path / "b.gguf", "llama", edit=edit)
    params = SamplingParams(max_tokens=20, temperature=1, seed=0)
    assert ours(own, params) == ours(plain, dataclasses.replace(params, top_k=3, repetition_penalty=1.3))
    assert ours(own, params) != ours(plain, params)


def test_every_front_end_takes_the_settings(configured, run, tmp_path):
    folder = configured(num_beams=3, no_repeat_ngram_size=2, max_new_tokens=9)
    with LLM(configured()) as llm:
        (expected,) = llm.chat(CHAT, SamplingParams(num_beams=3, no_repeat_ngram_size=2, max_tokens=9))
        assert expected.text != llm.chat(CHAT, SamplingParams(max_tokens=9))[0].text
    with LLM(folder, max_num_seqs=2) as llm:
        assert llm.chat(CHAT) == [expected]
        assert [delta.completion for delta in llm.stream(CHAT)] == [expected]
        assert llm.conversation().chat("Hello") == expected
    assert run("generate", folder, "Hello").out == expected.text + "\n"
    assert run("chat", folder, stdin=b"Hello\n").out == expected.text + "\n"
    assert run("verify", folder, "Hello", "--max-tokens", 9).code == 0
    run("batch", folder, "-", "-o", tmp_path / "out.jsonl", stdin=b"Hello\n")
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == expected.token_ids
    with serving(folder) as server:
        reply = json.loads(server.fetch("/v1/chat/completions", {"messages": CHAT})[1])
        assert reply["choices"][0]["message"]["content"] == expected.text
        body = {"prompt": expected.prompt_token_ids, "stream": True, "return_token_ids": True}
        assert json.dumps(expected.token_ids, separators=",:") in server.fetch("/v1/completions", body)[1].replace(
            " ", ""
        )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0.3, "top_k": 40, "do_sample": True}, {"temperature": 0.3, "top_k": 40}),
        ({"do_sample": False}, {}),
        ({}, {"temperature": 1}),
    ],
)
def test_the_server_takes_the_checkpoints_temperature(configured, settings, expected):
    body = {"prompt": PROMPT, "seed": 1, "max_tokens": 20, "return_token_ids": True}
    with serving(configured(**settings)) as server:
        (choice,) = json.loads(server.fetch("/v1/completions", body)[1])["choices"]
    assert choice["token_ids"] == ours(configured(), SamplingParams(max_tokens=20, seed=1, **expected))


def test_a_setting_gives_way_to_what_the_caller_asks_for(configured):
    folder, plain = configured(num_beams=2, min_new_tokens=50, stop_strings="a", no_repeat_ngram_size=1), configured()
    assert ours(folder, SamplingParams(choice=["aaa"])) == ours(plain, SamplingParams(choice=["aaa"]))
    sampled = SamplingParams(max_tokens=5, temperature=1, seed=0, no_repeat_ngram_size=0)
    assert ours(folder, sampled) == ours(plain, dataclasses.replace(sampled, min_tokens=5))
    assert len(ours(folder, max_model_len=12)) == 12 - len(PROMPT)


@pytest.mark.parametrize(
    ("name", "value", "params"),
    [
        ("typical_p", 0.5, {"temperature": 1}),
        ("penalty_alpha", 0.6, {}),
        ("num_beam_groups", 2, {"num_beams": 4}),
        ("guidance_scale", 2.0, {}),
        ("sequence_bias", [[[5], 2.0]], {}),
        ("max_length", 4, {"max_tokens": "auto"}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name_where_it_would_act(configured, name, value, params):
    folder, params = configured(**{name: value}), SamplingParams(**{"max_tokens": 3} | params)
    with pytest.raises(SametokenError, match=f"sets {name}=.*generation_config=False"):
        ours(folder, params)
    assert ours(folder, params, generation_config=False)
    if params != SamplingParams(max_tokens=3):
        assert ours(folder, SamplingParams(max_tokens=3))


@pytest.mark.parametrize(
    "settings",
    [{"top_p": 7}, {"num_beams": "four"}, {"bad_words_ids": [3]}, {"max_length": 1.5}, {"forced_eos_token_id": 9}],
)
def test_an_invalid_setting_is_named_with_its_file(configured, settings):
    with pytest.raises(SametokenError, match=f"generation_config.json: .*{next(iter(settings))}"):
        LLM(configured(**settings))
    assert ours(configured(**settings), SamplingParams(max_tokens=2), generation_config=False)


def test_whatever_can_change_an_output_changes_the_fingerprint_and_is_in_the_manifest(configured):
    plain, own = configured(top_k=0, temperature=None), configured(repetition_penalty=1.1)
    engines = [(plain, {}), (own, {}), (plain, {"allow_special_tokens": True}), (plain, {"verbatim_chat": True})]
    manifests = []
    for folder, options in (*engines, (own, {"generation_config": False})):
        with LLM(folder, **options) as llm, LLM.from_manifest(llm.manifest) as again:
            manifests.append(llm.manifest)
            assert again.manifest == llm.manifest
    assert len({each["fingerprint"] for each in manifests}) == len(engines)
    assert manifests[-1]["fingerprint"] == manifests[0]["fingerprint"]
    with pytest.raises(SametokenError, match="differs in: generation_config"):
        LLM.from_manifest(manifests[0], model=own)


def test_with_no_limit_a_reply_runs_to_its_end_and_plain_text_gets_256_tokens(configured, run):
    folder = configured(config={"max_position_embeddings": 700}, suppress_tokens=[EOS])
    with LLM(folder) as llm:
        (reply,), (text,) = llm.chat(CHAT), llm.generate(PROMPT)
        assert len(reply.prompt_token_ids + reply.token_ids) == 700
        assert len(text.token_ids) == 256
        assert len(llm.generate(PROMPT, SamplingParams(regex="x{300}"))[0].text) == 300
    assert json.loads(run("generate", folder, "Hello", "--json").out)["token_ids"] == reply.token_ids


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_reply_with_no_limit_fails_only_if_it_outgrows_the_cache(checkpoint, num_beams):
    params = SamplingParams(num_beams=num_beams, min_tokens=5, logit_bias={EOS: 50})
    with LLM(checkpoint(), cache_tokens=96) as small, LLM(checkpoint()) as large:
        assert small.chat(CHAT, params) == large.chat(CHAT, params)
        (endless,) = small.chat(CHAT, SamplingParams(num_beams=num_beams, suppress_tokens=[EOS]))
        assert "outgrew the whole cache" in endless.error


@pytest.mark.parametrize(("length", "ceiling"), [(8, 1024), (300, 1200)])
def test_an_encoder_decoder_that_loops_is_cut_in_proportion_to_its_prompt(configured, length, ceiling):
    with LLM(configured("t5", suppress_tokens=[EOS]), max_model_len=1300, draft=None, threads=1) as llm:
        (completion,) = llm.generate([7] * length)
    assert (len(completion.token_ids), completion.finish_reason) == (ceiling, "length")


def test_min_new_tokens_of_zero_overrides_min_length(configured):
    first = ours(configured(max_new_tokens=1))[0]
    folder = configured(max_new_tokens=9, min_new_tokens=0, min_length=15, eos_token_id=[EOS, first])
    assert ours(folder) == theirs(folder) == [first]


def test_a_checkpoints_bad_word_that_the_model_cannot_write_bans_nothing(configured):
    plain = ours(configured(max_new_tokens=5))
    assert ours(configured(max_new_tokens=5, bad_words_ids=[[9999], [plain[0], 9999]])) == plain


def test_the_server_refuses_sampled_beams_only_where_the_beams_would_run(configured):
    body = {"prompt": PROMPT, "seed": 1, "max_tokens": 5}
    scored = {"echo": True, "logprobs": 1}
    with serving(configured(num_beams=2, do_sample=True, temperature=0.7)) as server:
        assert "sets num_beams=2" in server.fetch("/v1/completions", body)[1]
        for more in ({"max_tokens": 0}, scored, {"regex": "[a-z]{3}"}, {"n": 3}, {"logprobs_mode": "processed"}):
            replies = [server.fetch("/v1/completions", body | more | each) for each in ({}, {"temperature": 0.7})]
            assert [status for status, _ in replies] == [200, 200]
            assert json.loads(replies[0][1])["choices"] == json.loads(replies[1][1])["choices"]
