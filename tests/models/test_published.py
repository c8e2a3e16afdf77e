"""Checkpoints as their makers publish them: inside multimodal wrappers, in MXFP4, and with older spellings."""

import functools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import sametoken.hf
from sametoken import LLM, SametokenError
from sametoken.backends.matrices.mxfp4 import Mxfp4Matrix
from sametoken.loader import tensors as tensor_files
from sametoken.loader.config import Config
from sametoken.loader.locate import open_checkpoint
from sametoken.models import families
from sametoken.text.processor import TextProcessor
from sametoken.text.tokenizer import Tokenizer
from tests.support.checkpoints import (
    EOS,
    TEMPLATE,
    VARIANTS,
    build_model,
    edit_json,
    edit_tensors,
    write_sentencepiece_tokenizer,
    write_tokenizer,
)
from tests.support.engines import alone, exactly, random_prompt, record_spans
from tests.support.mxfp4 import write_mxfp4
from tests.support.oracle import assert_agrees

PROMPT = random_prompt(24)
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
_GEMMA4_VISION = {**_VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_PATCHES = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
_SAMPLES = {"audio_embed_dim": 16}
_TEXT_FIRST = ("language_model.model.", "language_model.lm_head.")
_MODEL_FIRST = ("model.language_model.", "lm_head.")

# type -> the variant of its text model, its other towers, and the published prefixes of the text model's body and head
WRAPPERS = {
    "gemma3": ("gemma3", {"vision_config": {**_VISION, "image_size": 32}, "mm_tokens_per_image": 4}, _TEXT_FIRST),
    "gemma4": ("gemma4", {"vision_config": _GEMMA4_VISION, "audio_config": _VISION}, _MODEL_FIRST),
    "gemma4_unified": ("gemma4-unified", {"vision_config": _PATCHES, "audio_config": _SAMPLES}, _MODEL_FIRST),
    "mistral3": ("ministral3", {"vision_config": {**_VISION, "image_size": 32}}, _TEXT_FIRST),
    "qwen3_5": ("qwen3.5", {"vision_config": _QWEN_VISION}, _MODEL_FIRST),
    "qwen3_5_moe": ("qwen3.5-moe", {"vision_config": _QWEN_VISION}, _MODEL_FIRST),
    "qwen3_vl": ("qwen3-vl", None, _MODEL_FIRST),  # these two variants are wrappers already
    "qwen3_vl_moe": ("qwen3-vl-moe", None, _MODEL_FIRST),
}
each_wrapper = pytest.mark.parametrize("kind", WRAPPERS)


@functools.cache
def build_wrapper(kind):
    """In float32, around the text model that `checkpoint` writes."""
    variant, towers, _ = WRAPPERS[kind]
    text = build_model(variant).float()
    if towers is None:
        return text
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), tie_word_embeddings=text.config.tie_word_embeddings, **towers
    )
    wrapper = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.lm_head.load_state_dict(text.lm_head.state_dict())
    return wrapper.eval()


def write_wrapper(folder, kind):
    build_wrapper(kind).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def output(model, **options):
    with LLM(model, draft=None, **options) as llm:
        return llm.generate(PROMPT, exactly(6))


@pytest.fixture(scope="module")
def text_output(checkpoint):
    return functools.cache(lambda variant: output(checkpoint(variant)))


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """Its experts are wider than one block of a sum."""
    return functools.cache(
        lambda **options: write_mxfp4(tmp_path_factory.mktemp("mxfp4"), intermediate_size=288, **options)
    )


@each_wrapper
def test_a_wrapper_equals_its_text_model_and_reads_no_other_tensor(kind, text_output, tmp_path, monkeypatch, caplog):
    variant, _, prefixes = WRAPPERS[kind]
    read, names_read = tensor_files._read, []
    monkeypatch.setattr(tensor_files, "_read", lambda *args: names_read.append(args[-1]) or read(*args))
    completions = output(write_wrapper(tmp_path, kind))
    assert names_read
    assert all(name.startswith(prefixes) for name in names_read)
    assert len(names_read) < len(load_file(tmp_path / "model.safetensors"))
    assert completions == text_output(variant)
    assert_agrees(build_wrapper(kind), completions[0], 1e-4)
    assert "no use for" not in caplog.text


@each_wrapper
def test_a_wrappers_end_token_and_template_are_found_where_it_keeps_them(kind, tmp_path):
    folder = write_wrapper(tmp_path, kind)
    (folder / "generation_config.json").unlink()
    text_config = {**build_wrapper(kind).config.text_config.to_dict(), "eos_token_id": [EOS, 7]}
    edit_json(folder / "config.json", without=["eos_token_id"], text_config=text_config)
    edit_json(folder / "tokenizer_config.json", without=["chat_template"])
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    text = TextProcessor(open_checkpoint(folder), 301)
    assert text.eos_token_ids == {EOS, 7}
    assert text.templates.sources == {"default": TEMPLATE}


@each_wrapper
def test_a_wrappers_state_dict_replaces_the_weights(kind, text_output, tmp_path):
    folder = write_wrapper(tmp_path, kind)
    edit_tensors(folder, lambda tensors: {name: tensor * 0.5 for name, tensor in tensors.items()})
    with LLM(folder, draft=None) as llm:
        llm.load_weights(build_wrapper(kind).state_dict())
        assert llm.generate(PROMPT, exactly(6)) == text_output(WRAPPERS[kind][0])


@each_wrapper
def test_the_drop_in_runs_a_live_wrapper_on_text_only(kind, text_output):
    wrapper, options = build_wrapper(kind), {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    ids = torch.tensor([[2, 2, *PROMPT], [*PROMPT, 2, 2]])
    mask = torch.tensor([[0, 0, *[1] * len(PROMPT)], [*[1] * len(PROMPT), 0, 0]])
    # A processor adds the types even where there is no image.
    types = {"token_type_ids" if kind == "gemma3" else "mm_token_type_ids": torch.zeros_like(ids)}
    for inputs in ({}, {} if kind == "mistral3" else types):
        result = sametoken.hf.generate(wrapper, ids, attention_mask=mask, **inputs, **options)
        assert result[:, -6:].tolist() == [text_output(WRAPPERS[kind][0])[0].token_ids] * 2
    assert torch.equal(
        wrapper.generate(ids, attention_mask=mask, custom_generate=sametoken.hf.decode, **options), result
    )
    sampled = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "output_hidden_states": True}
    repeated = sametoken.hf.generate(
        wrapper, ids, attention_mask=mask, return_dict_in_generate=True, **options | sampled
    )
    assert torch.equal(repeated.sequences, result.repeat_interleave(2, 0))
    with pytest.raises(SametokenError, match="pixel_values is not supported"):
        sametoken.hf.generate(wrapper, ids, pixel_values=torch.zeros(2, 3, 32, 32), **options)
    with pytest.raises(SametokenError, match="token_type_ids"):
        sametoken.hf.generate(wrapper, ids, **dict.fromkeys(types, torch.ones_like(ids)), **options)


@pytest.mark.parametrize("kind", ["image", "image_url", "input_audio"])
def test_a_part_of_a_message_that_is_not_text_is_refused_by_name(llm, kind):
    content = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: "cat.png"}]
    with pytest.raises(SametokenError, match=f"not text .*'{kind}'"):
        llm.chat([{"role": "user", "content": content}])


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizer"])
@pytest.mark.parametrize("kind", ["granite", "granitemoe", "granitemoehybrid", "olmo2", "olmo3", "mixtral", "mistral3"])
def test_a_tokenizer_class_that_transformers_ignores_is_ignored(tmp_path, kind, named):
    write_tokenizer(tmp_path)
    if named == "LlamaTokenizer":
        write_sentencepiece_tokenizer(tmp_path, legacy=False)
    else:
        stored, steps = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), tokenizers.pre_tokenizers
        stored.pre_tokenizer = steps.Sequence([steps.Split("h", "isolated"), stored.pre_tokenizer])
        stored.save(str(tmp_path / "tokenizer.json"))
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=named)
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    text, theirs = "a the</s>the", transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert Tokenizer(open_checkpoint(tmp_path), "transformers").encode(text) == theirs(text).input_ids


def test_mxfp4_experts_give_the_bits_of_the_same_values_as_floats(mxfp4):
    completions = output(mxfp4())
    assert completions == output(mxfp4(dequantized=True))
    # Without `dequantize`, transformers would ask the hub for kernels.
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    oracle = transformers.AutoModelForCausalLM.from_pretrained(mxfp4(), dtype=torch.float32, **options).float()
    assert_agrees(oracle, completions[0], 1e-4)
    result = sametoken.hf.generate(oracle, torch.tensor([PROMPT]), max_new_tokens=6, eos_token_id=None)
    assert result[0, -6:].tolist() == completions[0].token_ids


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_mxfp4_experts_stay_at_four_bits_and_are_the_same_in_any_batch(mxfp4, quantize):
    prompts = [random_prompt(length, length) for length in (1, 20, 75)]
    with LLM(mxfp4(), quantize=quantize, draft=mxfp4(), draft_tokens=3, max_num_batched_tokens=19) as llm:
        assert llm.generate(prompts, exactly(8)) == alone(llm, prompts, exactly(8))
        weights = llm._engine.models.target.weights
        experts = {
            weight: held for weight, held in weights.items() if ".experts." in weight.name and not weight.is_vector
        }
        assert len(experts) == 4
        for weight, held in experts.items():
            assert list(map(type, held.matrices)) == [Mxfp4Matrix]
            assert held.matrices[0].data.nbytes * 8 <= 4.5 * np.prod(weight.shape)


def test_mxfp4_experts_are_replaced_by_others_or_by_floats(mxfp4):
    with LLM(mxfp4(seed=1), draft=None) as llm, LLM(mxfp4(), draft=None) as expected:
        for source in (mxfp4(dequantized=True), mxfp4(seed=1), mxfp4()):
            llm.load_weights(load_file(source / "model.safetensors"))
            is_same = llm.generate(PROMPT, exactly(6)) == expected.generate(PROMPT, exactly(6))
            assert is_same == (source != mxfp4(seed=1))
        assert llm.fingerprint == expected.fingerprint
        tensors = load_file(mxfp4() / "model.safetensors")
        with pytest.raises(SametokenError, match="_scales must be given together"):
            llm.load_weights({name: tensor for name, tensor in tensors.items() if not name.endswith("_scales")})


@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5-moe", "qwen3-next", "mixtral", "lfm2-moe"])
def test_stacked_experts_equal_those_stored_one_by_one(checkpoint, text_output, tmp_path, variant):
    folder, stacked = shutil.copytree(checkpoint(variant), tmp_path / "model"), build_model(variant).state_dict()
    assert any(".experts.0." in name for name in load_file(folder / "model.safetensors"))
    edit_tensors(folder, lambda _: {name: tensor.clone() for name, tensor in stacked.items()})
    assert output(folder) == text_output(variant)


def test_an_mtp_layer_drafts_the_same_from_a_wrapper_with_its_experts_in_either_layout(checkpoint, tmp_path):
    source, folder = checkpoint("qwen3.5-moe", mtp=True), write_wrapper(tmp_path, "qwen3_5_moe")
    head = {name: tensor for name, tensor in load_file(source / "model.safetensors").items() if name.startswith("mtp.")}
    prefix = "mtp.layers.0.mlp.experts"
    stacks = (*head.pop(f"{prefix}.gate_up_proj").chunk(2, 1), head.pop(f"{prefix}.down_proj"))
    for name, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True):
        head |= {f"{prefix}.{number}.{name}.weight": each.clone() for number, each in enumerate(stack)}
    edit_tensors(folder, lambda tensors: tensors.update(head))

    def drafted(model):
        with LLM(model, draft="mtp", draft_tokens=2) as llm:
            passes = record_spans(llm)
            return llm.generate(PROMPT, exactly(6)), [list(span.token_ids) for spans in passes for span in spans]

    completions, token_ids = drafted(folder)
    assert len(token_ids[1]) == 3
    assert (completions, token_ids) == drafted(source)


def test_a_text_model_may_still_name_its_wrapper_as_its_architecture(checkpoint, text_output, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3.5"), tmp_path / "model")
    edit_json(folder / "config.json", architectures=["Qwen3_5ForConditionalGeneration"])
    edit_tensors(
        folder,
        lambda tensors: {
            re.sub(r"^model\.(language_model\.)?", _MODEL_FIRST[0], name): t for name, t in tensors.items()
        },
    )
    assert output(folder) == text_output("qwen3.5")


@pytest.mark.parametrize("kind", ["gemma4_unified", "qwen3_vl", "qwen3_vl_moe"])
def test_a_text_config_on_its_own_builds_what_its_wrapper_builds(kind):
    config = build_wrapper(kind).config
    is_tied, names = config.tie_word_embeddings, [type(build_wrapper(kind)).__name__]
    values = {**config.text_config.to_dict(), "tie_word_embeddings": is_tied, "architectures": names}
    alone, wrapped = (families.build_model(Config(each, kind)) for each in (values, config.to_dict()))
    assert replace(alone, model_type=kind) == wrapped


@pytest.mark.parametrize("model_type", ["gemma4_unified_text", "qwen3_next", "qwen3_vl_text", "qwen3_vl_moe_text"])
def test_omitted_keys_have_the_defaults_of_transformers(model_type):
    sizes = {"vocab_size": 301, "hidden_size": 256, "intermediate_size": 8, "num_attention_heads": 32}
    given = {"model_type": model_type, "num_hidden_layers": 7, **sizes}
    filled = transformers.AutoConfig.for_model(**given).to_dict()
    assert families.build_model(Config(given, "given")) == families.build_model(Config(filled, "filled"))


@pytest.mark.parametrize(
    ("model_type", "unread"),
    [
        ("gemma4_unified_text", {"hidden_size_per_layer_input": 8, "enable_moe_block": True}),
        ("qwen3_vl_text", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
        ("qwen3_vl_moe_text", {"use_sliding_window": True, "sliding_window": 4, "norm_topk_prob": False}),
    ],
)
def test_keys_of_a_sibling_family_that_transformers_does_not_read_change_nothing(model_type, unread):
    values = transformers.AutoConfig.for_model(model_type, num_hidden_layers=6).to_dict()
    assert families.build_model(Config(values | unread, "more")) == families.build_model(Config(values, "plain"))


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("variant", "older", "without"),
    [
        ("granitemoe", {"rope_theta": 1.5e6, "rope_scaling": None}, []),
        ("granite-hybrid", {"rope_theta": 1e7, "layer_types": ["mamba", "attention"]}, ["time_step_limit"]),
        ("qwen3-moe", {"rope_theta": 1e6, "num_experts": 5, "sliding_window": None}, ["num_local_experts"]),
        (
            "qwen3-next",
            {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "rope_scaling": None, "full_attention_interval": 2},
            ["layer_types"],
        ),
        ("gemma4-unified", {"global_head_dim": 32, "num_global_key_value_heads": 1}, ["per_layer_config"]),
        ("gpt-oss", {"rope_theta": 1.5e5, "rope_scaling": {**_YARN, "truncate": False}, "experts_per_token": 2}, []),
        ("olmo3", {"rope_theta": 5e5, "rope_scaling": {**_YARN, "attention_factor": 1.2}}, []),
        ("gemma2", {"rope_theta": 1e4, "hidden_act": "gelu_pytorch_tanh"}, ["layer_types", "tie_word_embeddings"]),
        ("gemma4-moe", {"global_head_dim": 32, "num_global_key_value_heads": 1}, ["per_layer_config"]),
        (
            "lfm2",
            {"rope_theta": 1e5, "block_ff_dim": 200, "full_attn_idxs": [1], "tie_embedding": False},
            ["intermediate_size", "layer_types", "tie_word_embeddings"],
        ),
    ],
)
def test_older_spellings_are_read_as_transformers_reads_them(variant, older, without):
    model_type, _, settings = VARIANTS[variant]
    today = transformers.AutoConfig.for_model(model_type, vocab_size=301, **settings).to_dict()
    values = {key: value for key, value in today.items() if key not in (*without, "rope_parameters")} | older
    converted = transformers.AutoConfig.for_model(**json.loads(json.dumps(values))).to_dict()
    assert families.build_model(Config(values, "older")) == families.build_model(Config(converted, "converted"))


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        (
            "ministral3",
            {"quantization_config": {"quant_method": "hqq"}},
            "not supported for hqq. Use the model's 16-bit",
        ),
        ("mixtral", {"quantization_config": {"quant_method": "mxfp4"}}, "not supported for mxfp4"),
        ("lfm2", {"layer_types": ["conv", "conv"]}, "no attention layer"),
        ("granitemoe", {"intermediate_size": 40}, r"gate_up_proj has the shape \(5, 88, 72\), but .* \(5, 80, 72\)"),
        ("qwen3.5", {"model_type": "qwen3_5"}, "text_config is missing"),
        ("qwen3-next", {"linear_num_key_heads": 3}, r"linear_num_key_heads \(3\) does not divide"),
        ("qwen3-next", {"linear_value_head_dim": 8}, r"in_proj_qkvz.weight has the shape \(368, 72\)"),
        ("qwen3-next", {"num_experts_per_tok": 6}, "only 5 experts"),
        ("qwen3-next", {"decoder_sparse_step": 0}, "decoder_sparse_step must be greater"),
        ("qwen3-next", {"architectures": ["Qwen3NextForSequenceClassification"]}, "does not generate text"),
        ("gemma4-unified", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is not supported"),
        ("gemma4-unified", {"model_type": "gemma4_unified_assistant"}, "'gemma4_unified_assistant' is not supported"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(checkpoint, tmp_path, variant, changes, message):
    folder = shutil.copytree(checkpoint(variant), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SametokenError, match=message):
        LLM(folder)


def test_mxfp4_blocks_that_do_not_match_their_scales_are_refused(mxfp4, tmp_path):
    folder, name = shutil.copytree(mxfp4(), tmp_path / "model"), "model.layers.0.mlp.experts.down_proj_scales"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name][..., 1:].contiguous()}))
    with pytest.raises(SametokenError, match=r"down_proj_scales .* are not MXFP4"):
        LLM(folder)
