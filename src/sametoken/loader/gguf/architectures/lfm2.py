"""LFM2, dense or with experts. A layer with no key heads is a convolution."""

from . import common
from .common import NUMBERED_PROJECTIONS, QKV, Settings
from .source import Source

_SIGMOID = 2
_EXPERT_SIZE = "expert_feed_forward_length"


def lfm2(source: Source) -> Settings:
    keys, config = source.keys, common.read_llama(source, final_norm=("token_embd_norm", "embedding_norm"))
    attends = keys.by_layer("attention.head_count_kv", config["num_attention_heads"])
    num_layers, has_experts = config["num_hidden_layers"], source.has_experts
    num_dense = keys.count("leading_dense_block_count", most=num_layers) if has_experts else num_layers
    config["conv_bias"] = source.any_layer_has("shortconv.conv.bias")
    config["use_expert_bias"] = source.any_layer_has("exp_probs_b.bias")
    for index, layer in enumerate(source.layers(num_layers)):
        layer.rename({"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"})
        if attends[index]:
            common.check_qkv(layer, config)
            layer.rename(QKV | {"attn_output": "self_attn.out_proj"}, bias=config["attention_bias"])
            layer.rename({"attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm"})
        else:
            config["conv_L_cache"] = _short_conv(layer, config)
        if index < num_dense:
            config["intermediate_size"] = common.read_mlp_size(layer)
            common.rename_mlp(layer, "feed_forward", NUMBERED_PROJECTIONS)
            continue
        layer.rename({"ffn_gate_inp": "feed_forward.gate"})
        layer.rename_experts("feed_forward.experts", NUMBERED_PROJECTIONS, _EXPERT_SIZE)
        if config["use_expert_bias"]:
            layer.put("feed_forward.expert_bias", layer.take("exp_probs_b.bias"))

    config["layer_types"] = ["full_attention" if each else "conv" for each in attends]
    config["norm_eps"] = config["rms_norm_eps"]
    if not has_experts:
        return config | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False}
    keys.expect("expert_gating_func", _SIGMOID)
    config |= common.read_experts(keys)
    return config | {
        "model_type": "lfm2_moe",
        "num_dense_layers": num_dense,
        "moe_intermediate_size": keys.size(_EXPERT_SIZE),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1,
    }


def _short_conv(layer: Source, config: Settings) -> int:
    """Returns the size of its kernel."""
    name, size = "shortconv.conv.weight", layer.keys.size("shortconv.l_cache")
    layer.put("conv.conv.weight", layer.take_reshaped(name, (config["hidden_size"], 1, size), "shortconv.l_cache"))
    if config["conv_bias"]:
        layer.put("conv.conv.bias", layer.take("shortconv.conv.bias"))
    layer.rename({"shortconv.in_proj": "conv.in_proj", "shortconv.out_proj": "conv.out_proj"}, bias=config["conv_bias"])
    return size
