"""The keys and tensors that most architectures share."""

from functools import partial
from typing import Any, TypeAlias

from . import layouts
from .keys import Keys
from .rope import read_rope
from .source import Source

Settings: TypeAlias = dict[str, Any]
"""As in config.json."""

NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
QKV = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
ATTENTION_OUT = {"attn_output": "self_attn.o_proj"}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")
MAX_HEAD_DIM = 4096
_MAX_LAYERS = 1024


def read_sizes(source: Source, *, num_extra_layers: int = 0) -> Settings:
    """Those that every architecture has. `num_extra_layers` follow the model's own."""
    keys = source.keys
    num_blocks = keys.size("block_count", most=_MAX_LAYERS)
    for index in range(num_blocks - num_extra_layers):
        if not source.has_layer(index):
            keys.refuse("block_count", f"is {num_blocks}, but there are no tensors blk.{index}.*")
    if source.has_layer(num_blocks):
        keys.refuse("block_count", f"is {num_blocks}, but there are tensors blk.{num_blocks}.*")
    hidden_size = source.size_of("embedding_length", "token_embd.weight", 1)
    return {
        "num_hidden_layers": num_blocks - num_extra_layers,
        "hidden_size": hidden_size,
        "vocab_size": source.peek("token_embd.weight").shape[0],
        "max_position_embeddings": keys.size("context_length"),
        "num_attention_heads": keys.size("attention.head_count", most=hidden_size),
        "tie_word_embeddings": "output.weight" not in source,
    }


def read_decoder(
    source: Source, *, final_norm: tuple[str, str] = ("output_norm", "norm"), num_extra_layers: int = 0
) -> Settings:
    """For Llama and its descendants. It renames the tensors outside the layers."""
    keys, config = source.keys, read_sizes(source, num_extra_layers=num_extra_layers)
    config["head_dim"] = read_head_dim(keys, config["hidden_size"] // config["num_attention_heads"])
    config["rms_norm_eps"] = keys.number("attention.layer_norm_rms_epsilon")
    config["attention_bias"] = source.any_layer_has(*(f"{name}.bias" for name in (*QKV, *ATTENTION_OUT, "attn_qkv")))
    source.rename(dict([("token_embd", "embed_tokens"), final_norm]))
    source.rename({} if config["tie_word_embeddings"] else {"output": "lm_head"})
    return config


def read_llama(source: Source, *, is_permuted: bool = False, **options: Any) -> Settings:
    """`read_decoder`, for a model with one kind of head. A partial rope would pair permuted heads differently."""
    config = read_decoder(source, **options)
    num_heads, size = config["num_attention_heads"], source.keys.size
    return config | {
        "num_key_value_heads": check_kv_heads(source.keys, size("attention.head_count_kv", num_heads), num_heads),
        "intermediate_size": 1,  # until a layer is found to have an MLP
        "rope_parameters": read_rope(source, config["head_dim"], may_be_partial=not is_permuted),
    }


def read_head_dim(keys: Keys, default: int, suffix: str = "") -> int:
    head_dim = keys.size(f"attention.key_length{suffix}", default, most=MAX_HEAD_DIM)
    if head_dim % 2:
        keys.refuse(f"attention.key_length{suffix}", f"must be even, not {head_dim}")
    keys.expect(f"attention.value_length{suffix}", head_dim)
    return head_dim


def check_kv_heads(keys: Keys, num_kv_heads: int, num_heads: int) -> int:
    if not num_kv_heads or num_heads % num_kv_heads:
        keys.refuse("attention.head_count_kv", f"({num_kv_heads}) does not divide the {num_heads} heads")
    return num_kv_heads


def read_experts(keys: Keys) -> Settings:
    count = keys.size("expert_count")
    return {"num_local_experts": count, "num_experts_per_tok": keys.size("expert_used_count", most=count)}


def read_windows(keys: Keys, period: int, default_window: int = 0) -> Settings:
    """Unless the file has a pattern, the last of every `period` layers has no window."""
    key, num_layers = "attention.sliding_window_pattern", keys.size("block_count")
    if keys.is_list(key):
        sliding = keys.by_layer(key)
    else:
        period = keys.count(key, period)
        sliding = [not period or (index + 1) % period for index in range(num_layers)]
    window = keys.count("attention.sliding_window", default_window)
    kinds = ["sliding_attention" if window and each else "full_attention" for each in sliding]
    return {"sliding_window": window or None, "layer_types": kinds}


def check_qkv(layer: Source, config: Settings, *, is_gated: bool = False) -> None:
    """Also parts the projections, if the file has them fused. A gated layer's queries come with their gates."""
    query_size = config["num_attention_heads"] * config["head_dim"] * (2 if is_gated else 1)
    key_size = config["num_key_value_heads"] * config["head_dim"]
    parts = {"attn_q": query_size, "attn_k": key_size, "attn_v": key_size}
    layer.unfuse("attn_qkv", parts, "attention.head_count", "attention.head_count_kv", "attention.key_length")
    for name, size, key in (("attn_q", query_size, "head_count"), ("attn_k", key_size, "head_count_kv")):
        for each in (f"{name}.weight", f"{name}.bias"):
            if each in layer:
                layer.check_axis(each, 0, size, f"attention.{key}", "attention.key_length")


def rename_attention(layer: Source, config: Settings, *, is_permuted: bool = False, is_gated: bool = False) -> None:
    """Where heads are permuted, rope's pairs lie side by side in the file. transformers has them half a head apart."""
    check_qkv(layer, config, is_gated=is_gated)
    if is_permuted:
        for name, key in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
            layer.change(name, partial(layouts.regrouped, groups=(config[key], config["head_dim"] // 2, 2)))
    layer.rename(QKV | ATTENTION_OUT, bias=config["attention_bias"])


def rename_mlp(
    layer: Source,
    new: str = "mlp",
    projections: tuple[str, str, str] = PROJECTIONS,
    *,
    suffix: str = "",
    bias: bool = False,
) -> None:
    olds = (f"ffn_{name}{suffix}" for name in ("gate", "up", "down"))
    layer.rename({old: f"{new}.{name}" for old, name in zip(olds, projections, strict=True)}, bias=bias)


def rename_dense_layers(source: Source, config: Settings, norms: dict[str, str], *, is_permuted: bool = False) -> None:
    """Renames layers that all have Llama's attention and MLP, and puts the MLP's size in the config."""
    for layer in source.layers(config["num_hidden_layers"]):
        config["intermediate_size"] = read_mlp_size(layer)
        rename_attention(layer, config, is_permuted=is_permuted)
        rename_mlp(layer, bias=config.get("mlp_bias", False))
        layer.rename(norms)


def read_mlp_size(layer: Source) -> int:
    return layer.size_of("feed_forward_length", "ffn_down.weight", 1)


def has_mlp_bias(source: Source) -> bool:
    return source.any_layer_has("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")
