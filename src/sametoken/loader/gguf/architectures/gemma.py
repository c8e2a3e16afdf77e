"""Gemma 2, 3 and 4. Their norms are stored ready to multiply by."""

from . import common, layouts
from .common import ATTENTION_OUT, HEAD_NORMS, PROJECTIONS, QKV, Settings
from .keys import Keys
from .rope import read_base, read_rope
from .source import Source

_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERT_PARTS = {
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_PER_LAYER_EMBEDDING = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_PER_LAYER_INPUT = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}


def gemma2(source: Source) -> Settings:
    keys, config = source.keys, _gemma(source, _NORMS, layers_of_27b=46)
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    config |= {key: keys.number(key, default) for key, default in caps.items()}
    return config | common.read_windows(keys, 2, 4096) | {"model_type": "gemma2"}


def gemma3(source: Source) -> Settings:
    keys, config = source.keys, _gemma(source, _NORMS | HEAD_NORMS, layers_of_27b=62)
    keys.expect("rope.dimension_count", config["head_dim"])
    ropes = _with_local_rope(keys, config["rope_parameters"])
    return config | common.read_windows(keys, 6) | {"model_type": "gemma3_text", "rope_parameters": ropes}


def gemma4(source: Source) -> Settings:
    keys, config = source.keys, common.read_decoder(source)
    config |= common.read_windows(keys, 6, keys.size("attention.sliding_window"))
    if config["layer_types"][-1] != "full_attention":
        keys.refuse("attention.sliding_window_pattern", "must end with a layer that has no window")
    num_layers, num_heads = config["num_hidden_layers"], config["num_attention_heads"]
    local_dim = common.read_head_dim(keys, config["head_dim"], "_swa")
    keys.expect("rope.dimension_count_swa", local_dim)
    num_shared = keys.count("attention.shared_kv_layers", most=num_layers - 1)
    if set(config["layer_types"][: num_layers - num_shared]) != set(config["layer_types"]):
        keys.refuse("attention.shared_kv_layers", "leaves a kind of layer with no keys and values to share")
    config |= _gemma4_mlp_sizes(keys, num_shared) | _per_layer_embedding(source, num_layers)
    config["per_layer_config"] = {}

    kv_heads = keys.by_layer("attention.head_count_kv", num_heads)
    for index, layer in enumerate(source.layers(num_layers)):
        is_global, is_shared = config["layer_types"][index] == "full_attention", index >= num_layers - num_shared
        heads = config["per_layer_config"][str(index)] = {
            "head_dim": config["head_dim"] if is_global else local_dim,
            "num_key_value_heads": common.check_kv_heads(keys, kv_heads[index], num_heads),
        }
        common.check_qkv(layer, config | heads)
        optional = {"attn_k", "attn_v", "attn_k_norm"} if is_shared else {"attn_v"} if is_global else set()
        absent = {name for name in optional if f"{name}.weight" not in layer}
        if is_global and not is_shared and config.setdefault("attention_k_eq_v", bool(absent)) != bool(absent):
            layer.refuse("attn_v.weight", "must be in all the global layers or in none")
        for modules, bias in ((QKV | ATTENTION_OUT, config["attention_bias"]), (HEAD_NORMS, False)):
            layer.rename({old: new for old, new in modules.items() if old not in absent}, bias=bias)
        config |= _gemma4_ffn(layer, config, keys.by_layer("feed_forward_length")[index])

    return config | {
        "model_type": "gemma4_text",
        "num_kv_shared_layers": num_shared,
        "rope_parameters": _with_local_rope(keys, read_rope(source, config["head_dim"])),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0),
    }


def _gemma(source: Source, norms: dict[str, str], *, layers_of_27b: int) -> Settings:
    """No file has the queries' scale. It follows from the heads' size, except in the 27B models."""
    config = common.read_llama(source)
    common.rename_dense_layers(source, config, norms)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar, "norm_weight_offset": 0}


def _with_local_rope(keys: Keys, rope: Settings) -> Settings:
    return {"full_attention": rope, "sliding_attention": {"rope_theta": read_base(keys, "rope.freq_base_swa", 1e4)}}


def _gemma4_mlp_sizes(keys: Keys, num_shared: int) -> Settings:
    sizes = keys.by_layer("feed_forward_length")
    is_doubled = sizes[-1] != sizes[0]
    if sizes != [sizes[0]] * (len(sizes) - num_shared) + [sizes[0] * (2 if is_doubled else 1)] * num_shared:
        keys.refuse("feed_forward_length", "may differ only by doubling in the layers that share keys and values")
    return {"intermediate_size": sizes[0], "use_double_wide_mlp": is_doubled}


def _per_layer_embedding(source: Source, num_layers: int) -> Settings:
    key, table = "embedding_length_per_layer_input", "per_layer_token_embd.weight"
    if not (size := source.keys.count(key)):
        return {"hidden_size_per_layer_input": 0}
    if table not in source:
        source.refuse(table, f"is missing, although {source.keys.name(key)} is {size}")
    source.check_axis(table, 1, num_layers * size, key)
    num_rows = source.peek(table).shape[0]
    source.rename(_PER_LAYER_EMBEDDING)
    return {"hidden_size_per_layer_input": size, "vocab_size_per_layer_input": num_rows}


def _gemma4_ffn(layer: Source, config: Settings, mlp_size: int) -> Settings:
    layer.check_axis("ffn_down.weight", 1, mlp_size, "feed_forward_length")
    common.rename_mlp(layer)
    layer.rename(_NORMS | (_PER_LAYER_INPUT if config["hidden_size_per_layer_input"] else {}))
    gain = "layer_output_scale.weight"
    layer.put("layer_scalar", layer.take(gain) if gain in layer else layouts.filled(1, 1))
    if not layer.has_experts:
        return {}
    layer.rename(_EXPERT_PARTS)
    layer.put("router.scale", layer.take("ffn_gate_inp.scale"))
    layer.put("router.per_expert_scale", layer.take("ffn_down_exps.scale"))
    layer.rename_experts("experts", PROJECTIONS, size_key := "expert_feed_forward_length")
    experts = common.read_experts(layer.keys)
    return experts | {
        "enable_moe_block": True,
        "top_k_experts": experts["num_experts_per_tok"],
        "moe_intermediate_size": layer.keys.size(size_key),
    }
