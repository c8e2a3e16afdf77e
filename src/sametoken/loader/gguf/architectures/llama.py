"""Llama, and the architectures that differ little from it."""

from . import common
from .common import HEAD_NORMS, NORMS, NUMBERED_PROJECTIONS, PROJECTIONS, Settings
from .rope import read_base
from .source import Source

_MAX_STRETCH = 4096


def llama(source: Source) -> Settings:
    """Mistral and Mixtral are stored under this name too."""
    window = source.keys.count("attention.sliding_window") or None
    if not source.has_experts:
        return _dense(source) | {"model_type": "mistral" if window else "llama", "sliding_window": window}
    config = common.read_llama(source, is_permuted=True) | common.read_experts(source.keys)
    for layer in source.layers(config["num_hidden_layers"]):
        common.rename_attention(layer, config, is_permuted=True)
        layer.rename(NORMS | {"ffn_gate_inp": "mlp.gate"})
        layer.rename_experts("mlp.experts", NUMBERED_PROJECTIONS, "feed_forward_length")
    size = source.keys.size("feed_forward_length")
    return config | {"model_type": "mixtral", "sliding_window": window, "intermediate_size": size}


def mistral3(source: Source) -> Settings:
    config, keys = _dense(source), source.keys
    rope = config["rope_parameters"]
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0)
    if config["max_position_embeddings"] > _MAX_STRETCH * rope["original_max_position_embeddings"]:
        keys.refuse("context_length", f"is over {_MAX_STRETCH} times the original context")
    return config | {"model_type": "ministral3", "sliding_window": keys.count("attention.sliding_window") or None}


def smollm3(source: Source) -> Settings:
    return _dense(source) | {"model_type": "smollm3", "no_rope_layers": source.keys.flags("attention.rope_pattern")}


def olmo2(source: Source) -> Settings:
    """With a window it is Olmo 3, whose rope is scaled only in the layers that have none."""
    config = common.read_llama(source) | common.read_windows(source.keys, 4)
    norms = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    common.rename_dense_layers(source, config, norms | HEAD_NORMS)
    if not config["sliding_window"]:
        return config | {"model_type": "olmo2"}
    rope = config["rope_parameters"]
    # Early files have `attention_factor` under this key. It is the whole factor, although llama.cpp applies it on top.
    if rope.get("rope_type") == "yarn" and (sharpening := source.keys.number("rope.scaling.attn_factor", 1)) != 1:
        rope["attention_factor"] = sharpening
    local = {
        "rope_theta": read_base(source.keys, "rope.freq_base_swa", rope["rope_theta"]),
        "partial_rotary_factor": rope["partial_rotary_factor"],
    }
    return config | {"model_type": "olmo3", "rope_parameters": {"full_attention": rope, "sliding_attention": local}}


def phi3(source: Source) -> Settings:
    """Its projections are fused in the file as they are in transformers."""
    config = common.read_llama(source)
    num_heads = config["num_attention_heads"] + 2 * config["num_key_value_heads"]
    for layer in source.layers(config["num_hidden_layers"]):
        config["intermediate_size"] = common.read_mlp_size(layer)
        head_keys = ("attention.head_count", "attention.head_count_kv")
        layer.check_axis("attn_qkv.weight", 0, num_heads * config["head_dim"], *head_keys)
        layer.rename({"attn_qkv": "self_attn.qkv_proj"} | common.ATTENTION_OUT, bias=config["attention_bias"])
        layer.rename(NORMS | {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"})
    return config | {
        "model_type": "phi3",
        "sliding_window": source.keys.count("attention.sliding_window") or None,
        "original_max_position_embeddings": config["rope_parameters"]["original_max_position_embeddings"],
    }


def gpt_oss(source: Source) -> Settings:
    keys, size_key = source.keys, "expert_feed_forward_length"
    config = common.read_llama(source) | common.read_experts(keys) | common.read_windows(keys, 2, 128)
    config["rope_parameters"].setdefault("truncate", False)  # as in the published configs. Older files leave it out
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    for layer in source.layers(config["num_hidden_layers"]):
        common.rename_attention(layer, config)
        layer.put("self_attn.sinks", layer.take("attn_sinks.weight"))
        layer.rename({"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"})
        layer.rename({"ffn_gate_inp": "mlp.router"}, bias=True)
        layer.rename_experts("mlp.experts", PROJECTIONS, size_key, bias=True)
    return config | {"model_type": "gpt_oss", "intermediate_size": keys.size(size_key)}


def _dense(source: Source) -> Settings:
    config = common.read_llama(source, is_permuted=True) | {"mlp_bias": common.has_mlp_bias(source)}
    common.rename_dense_layers(source, config, NORMS, is_permuted=True)
    return config
