"""Tiny random checkpoints, written by transformers. Their weights are large enough that a wrong mask or angle shows."""

import json
import zlib

import numpy as np
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from tests.support import grouped_variants, latent, nextn
from tests.support.wrappers import auto_class, config_for

BOS, EOS, VOCAB_SIZE = 0, 1, 301
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "word": {"type": "string", "maxLength": 4}, "size": {"enum": [1, 22]}},
    "required": ["ok", "word", "size"],
    "additionalProperties": False,
}
_AGENT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}CALLS{% endfor %}{% endfor %}"
    "[assistant] {{ '<think>' if think }}{{ '<think></think>' if enable_thinking == false }}"
)
BARE_CALL = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
_TAGGED_CALL = "<tool_call>" + BARE_CALL.replace('"parameters"', '"arguments"') + "</tool_call>"
MARK_IDS = {"<think>": 285, "</think>": 286, "<tool_call>": 287, "</tool_call>": 288}

_COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": 256}
_LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 151,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
_SMOLLM3 = {**_LLAMA, "pad_token_id": None}
_GPT2 = {"n_embd": 80, "n_layer": 2, "n_head": 2}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_OPT = {"hidden_size": 48, "ffn_dim": 100, "num_hidden_layers": 2, "num_attention_heads": 3}
_NEOX = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 3}


def _rope(kind, base=1000.0, **settings):
    return {"rope_type": kind, "rope_theta": base, **settings}


_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=64)

_GRANITE = {
    **_LLAMA,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
_LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44}
_QWEN3_5 = {
    **_LLAMA,
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _rope("default", partial_rotary_factor=0.5, mrope_section=[2, 2, 2], mrope_interleaved=True),
}
_QWEN3_VL = {**_LLAMA, "head_dim": 24, "rope_parameters": _rope("default", mrope_section=[4, 4, 4])}
_GEMMA4 = {
    **_LLAMA,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 4.0,
}
_GRANITE_HYBRID = {
    **_GRANITE,
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 52,
    "mamba_n_heads": 6,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
}
_LFM2 = {**_LLAMA, "layer_types": ["conv", "full_attention"], "pad_token_id": None}
_OLMO = {**_LLAMA, "pad_token_id": None}

# name -> the model type, the stored type and the config
VARIANTS = {
    "llama": ("llama", "bfloat16", _LLAMA),
    "llama-tied-biased": (
        "llama",
        "float32",
        {**_LLAMA, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    ),
    "llama3": (
        "llama",
        "float16",
        {**_LLAMA, "head_dim": 48, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}},
    ),
    "mistral": ("mistral", "bfloat16", {**_LLAMA, "sliding_window": 8, "num_key_value_heads": 1}),
    "gpt2": ("gpt2", "float32", _GPT2),
    "gpt2-options": (
        "gpt2",
        "float16",
        {**_GPT2, "activation_function": "gelu", "n_inner": 99, "scale_attn_by_inverse_layer_idx": True},
    ),
    "llama-linear": ("llama", "bfloat16", {**_LLAMA, "rope_parameters": _rope("linear", factor=3.0)}),
    "llama-yarn": ("llama", "bfloat16", {**_LLAMA, "head_dim": 32, "rope_parameters": _YARN}),
    "qwen2": ("qwen2", "bfloat16", {**_LLAMA, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", "bfloat16", {**_LLAMA, "head_dim": 20, "tie_word_embeddings": True}),
    "qwen3-yarn": (
        "qwen3",
        "float32",
        {
            **_LLAMA,
            "head_dim": 32,
            "rope_parameters": {**_YARN, "truncate": False, "beta_fast": 4, "attention_factor": 1.3},
        },
    ),
    "phi3": ("phi3", "bfloat16", {**_LLAMA, "sliding_window": 20, "pad_token_id": None}),
    "phi3-longrope": (
        "phi3",
        "bfloat16",
        {
            **_LLAMA,
            "pad_token_id": None,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 256,
            "rope_parameters": _rope(
                "longrope", partial_rotary_factor=0.5, short_factor=[1.0, 1.2, 2.0], long_factor=[3.0, 5.0, 9.0]
            ),
        },
    ),
    "gemma3": (
        "gemma3_text",
        "bfloat16",
        {
            **_LLAMA,
            "head_dim": 16,
            "query_pre_attn_scalar": 9,
            "sliding_window": 7,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": _rope("default"),
                "full_attention": _rope("linear", 1e5, factor=8.0),
            },
        },
    ),
    "smollm3": ("smollm3", "bfloat16", {**_SMOLLM3, "num_hidden_layers": 4}),
    "smollm3-window": (
        "smollm3",
        "float32",
        {**_SMOLLM3, "no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9},
    ),
    "opt": ("opt", "float16", _OPT),
    "opt-350m": ("opt", "float16", {**_OPT, "word_embed_proj_dim": 24, "do_layer_norm_before": False}),
    "opt-unbiased": ("opt", "float32", {**_OPT, "enable_bias": False, "_remove_final_layer_norm": True}),
    "gpt-neo": (
        "gpt_neo",
        "float32",
        {
            "hidden_size": 48,
            "num_heads": 4,
            "num_layers": 2,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 9,
        },
    ),
    "gptj": ("gptj", "float16", {**_GPT2, "rotary_dim": 12}),
    "gpt-neox": ("gpt_neox", "float16", _NEOX),
    "gpt-neox-sequential": ("gpt_neox", "float32", {**_NEOX, "use_parallel_residual": False, "attention_bias": False}),
    "granite": ("granite", "bfloat16", _GRANITE),
    "olmo2": ("olmo2", "float32", _OLMO),
    "olmo3": (
        "olmo3",
        "bfloat16",
        {
            **_OLMO,
            "head_dim": 32,
            "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {"sliding_attention": _rope("default"), "full_attention": _YARN},
        },
    ),
}
VARIANTS |= {
    "granitemoe": ("granitemoe", "bfloat16", {**_GRANITE, **_LOCAL_EXPERTS, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", "bfloat16", {**_LLAMA, **_EXPERTS, "head_dim": 20, "mlp_only_layers": [0]}),
    "mixtral": ("mixtral", "float16", {**_LLAMA, **_LOCAL_EXPERTS, "sliding_window": 12}),
    "qwen3.5": ("qwen3_5_text", "bfloat16", {**_QWEN3_5, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", "bfloat16", {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 52}),
    "qwen3-next": (
        "qwen3_next",
        "bfloat16",
        {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 52, "rope_parameters": _rope("default")},
    ),
    "qwen3-vl": ("qwen3_vl", "bfloat16", {**_QWEN3_VL, "tie_word_embeddings": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe", "bfloat16", {**_QWEN3_VL, **_EXPERTS}),
    "gemma4-unified": (
        "gemma4_unified_text",
        "bfloat16",
        {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma2": (
        "gemma2",
        "bfloat16",
        {
            **_LLAMA,
            "head_dim": 16,
            "query_pre_attn_scalar": 9,
            "sliding_window": 7,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    "gemma4": (
        "gemma4_text",
        "bfloat16",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": _GEMMA4["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 12,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        "bfloat16",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 44,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        "bfloat16",
        {
            **_LLAMA,
            **_LOCAL_EXPERTS,
            "hidden_size": 96,
            "intermediate_size": 64,
            "head_dim": 32,
            "sliding_window": 7,
            "swiglu_limit": 2.0,
            "rope_parameters": {**_YARN, "truncate": False},
        },
    ),
    "lfm2": ("lfm2", "bfloat16", {**_LFM2, "block_multiple_of": 8, "conv_bias": True}),
    "lfm2-moe": ("lfm2_moe", "bfloat16", {**_LFM2, **_EXPERTS, "num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "granite-hybrid": (
        "granitemoehybrid",
        "bfloat16",
        {**_GRANITE_HYBRID, "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "granite-hybrid-moe": ("granitemoehybrid", "bfloat16", {**_GRANITE_HYBRID, **_LOCAL_EXPERTS, "mamba_n_groups": 2}),
    "ministral3": (
        "ministral3",
        "bfloat16",
        {
            **_LLAMA,
            "head_dim": 32,
            "pad_token_id": None,
            "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
}
VARIANTS |= grouped_variants.VARIANTS
VARIANTS |= latent.VARIANTS
_T5 = {"d_model": 40, "d_kv": 12, "d_ff": 70, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": BOS}
_BART = {
    "d_model": 48,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 70,
    "decoder_ffn_dim": 90,
    "pad_token_id": 300,
    "decoder_start_token_id": BOS,
    "forced_eos_token_id": EOS,
}
SEQ2SEQ_VARIANTS = {
    "t5": ("t5", "float32", _T5),
    "flan-t5": (
        "t5",
        "bfloat16",
        {
            **_T5,
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
            "num_layers": 3,
            "num_decoder_layers": 2,
            "relative_attention_num_buckets": 12,
            "relative_attention_max_distance": 20,
        },
    ),
    "mt5": ("mt5", "bfloat16", {**_T5, "num_decoder_layers": 1}),
    "bart": ("bart", "float32", _BART),
    "bart-untied": ("bart", "float16", {**_BART, "tie_word_embeddings": False}),
    "mbart": ("mbart", "bfloat16", {**_BART, "scale_embedding": True}),
    "marian": ("marian", "float32", {**_BART, "scale_embedding": True, "activation_function": "swish"}),
}
RECURRENT_VARIANTS = [name for name in VARIANTS if name.startswith(("qwen3.5", "lfm2", "granite-hybrid"))]
RECURRENT_VARIANTS += ["qwen3-next", "nemotron-h"]


def build_model(variant, *, seed=0, noise=0.0, **overrides):
    """`noise` moves every weight a little, which makes a draft that is right only some of the time."""
    model_type, dtype, settings = (VARIANTS | SEQ2SEQ_VARIANTS)[variant]
    config = config_for(model_type, {**_COMMON, **settings, **overrides})
    return randomize(auto_class(config).from_config(config, dtype=torch.float32), dtype, seed, noise)


def named_weights(model):
    """Its parameters, and the buffers that hold trained values."""
    buffers = [
        (name, each)
        for name, each in model.named_buffers()
        if name.endswith(("layer_scalar", "expert_bias", "correction_bias", "logits_bias"))
    ]
    is_marian = getattr(getattr(model, "config", None), "model_type", None) == "marian"  # its sinusoids are not stored
    return [*((name, each) for name, each in model.named_parameters() if each.requires_grad or not is_marian), *buffers]


def randomize(model, dtype, seed, noise):
    for name, parameter in named_weights(model):
        # RandomState's integers are the same in every NumPy, which the recorded digest relies on.
        random = np.random.RandomState([seed, zlib.crc32(name.encode())])
        values = random.randint(-(2**20), 2**20, parameter.shape) / 2**22
        values += noise * random.randint(-(2**20), 2**20, parameter.shape) / 2**22
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale", "layer_scalar"))
        values -= 3 * name.endswith("A_log")  # so that a state remembers tens of tokens
        # Not `model.to(dtype)`, which would round the rotary frequencies too.
        parameter.data = torch.from_numpy(values + is_gain).float().to(getattr(torch, dtype))
    return model.eval()


def write_checkpoint(folder, variant, *, shard_size="1GB", mtp=False, **options):
    (model := build_model(variant, **options)).save_pretrained(folder, max_shard_size=shard_size)
    if mtp:
        head = randomize(nextn.head_for(model), VARIANTS[variant][1], 7, options.get("noise", 0.0))
        edit_tensors(folder, lambda tensors: tensors.update(nextn.stored(head, model)))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder, *, reverse=False):
    """Byte-level, with a few merges. It adds a BOS, and so does its chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    merges = [(a, b) for a in "Ġteao" for b in "thnrs"] + [("Ġt", "h"), ("Ġth", "e")]
    vocab = {token: i for i, token in enumerate(["<s>", "</s>", *alphabet, *(a + b for a, b in merges)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": TEMPLATE}))


def make_agent(folder, *, marks="added", calls=_TAGGED_CALL):
    """Gives a checkpoint a template with thinking and tools. Its marks are added tokens, special ones or text."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(
        [tokenizers.AddedToken(mark, special=marks == "special") for mark in MARK_IDS if marks != "text"]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=_AGENT_TEMPLATE.replace("CALLS", calls))
    return folder


def write_sentencepiece_tokenizer(folder, *, legacy):
    """As TinyLlama's is stored: a normalizer that prepends a space, and bytes as the fallback."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "w"), ("o", "r"), ("▁", "▁")]
    pieces = [*"▁abcdefghijklmnopqrstuvwxyz[]", *(a + b for a, b in merges)]
    vocab = {
        token: i for i, token in enumerate(["<s>", "</s>", "<unk>", *(f"<0x{b:02X}>" for b in range(256)), *pieces])
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True, fuse_unk=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens(["<s>", "</s>", "<unk>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy, unk_token="<unk>")


def edit_json(path, *, without=(), **changes):
    values = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in without}))


def edit_tensors(folder, edit):
    """`edit` changes the dict of tensors in place, or returns a new one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors) or tensors, folder / "model.safetensors", metadata={"format": "pt"})
