"""GPT-2 and GPT-NeoX. No file names the activation, so it is that of the published models."""

from functools import partial

from . import common, layouts
from .common import Settings
from .rope import read_rope
from .source import Source

_GPT2_MATRICES = {
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_NEOX_ATTENTION = {"attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"}
_NEOX_MLP = {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
_LAYERS_OF_NEOX_20B = 44


def gpt2(source: Source) -> Settings:
    config = _read_sizes(source, {"token_embd": "wte"}, "ln_f", "lm_head")
    num_positions = source.size_of("context_length", "position_embd.weight", 0)
    source.rename({"position_embd": "wpe"})
    for index, layer in enumerate(source.layers(config["num_hidden_layers"], "h")):
        config["n_inner"] = common.read_mlp_size(layer)
        layer.rename({"attn_norm": "ln_1", "ffn_norm": "ln_2"} | _GPT2_MATRICES, bias=True)
        for name in (f"h.{index}.{each}.weight" for each in _GPT2_MATRICES.values()):
            source.renamed[name] = layouts.transposed(source.renamed[name])
    return config | {
        "model_type": "gpt2",
        "n_embd": config["hidden_size"],
        "n_head": config["num_attention_heads"],
        "n_layer": config["num_hidden_layers"],
        "n_positions": num_positions,
        "layer_norm_epsilon": config["layer_norm_eps"],
    }


def gptneox(source: Source) -> Settings:
    config = _read_sizes(source, {"token_embd": "embed_in"}, "final_layer_norm", "embed_out")
    config["attention_bias"] = source.any_layer_has("attn_qkv.bias", "attn_output.bias")
    for layer in source.layers(config["num_hidden_layers"]):
        config["intermediate_size"] = common.read_mlp_size(layer)
        for name in filter(layer.__contains__, ("attn_qkv.weight", "attn_qkv.bias")):
            layer.check_axis(name, 0, 3 * config["hidden_size"], "embedding_length")
        # The file has all queries first. transformers has each head's query, key and value side by side.
        layer.change("attn_qkv", partial(layouts.regrouped, groups=(1, 3, config["num_attention_heads"])))
        layer.rename(_NEOX_ATTENTION, bias=config["attention_bias"])
        layer.rename(common.NORMS | _NEOX_MLP, bias=True)
    return config | {
        "model_type": "gpt_neox",
        "hidden_act": "gelu_fast" if config["num_hidden_layers"] == _LAYERS_OF_NEOX_20B else "gelu",
        "rope_parameters": read_rope(source, config["head_dim"]),
        "use_parallel_residual": source.keys.flag("use_parallel_residual", True),
    }


def _read_sizes(source: Source, embedding: dict[str, str], final_norm: str, head: str) -> Settings:
    """It renames the tensors outside the layers."""
    keys, config = source.keys, common.read_sizes(source)
    head_dim, rest = divmod(config["hidden_size"], config["num_attention_heads"])
    if rest or head_dim > common.MAX_HEAD_DIM:
        keys.refuse("attention.head_count", f"must divide embedding_length into heads of up to {common.MAX_HEAD_DIM}")
    keys.expect("attention.head_count_kv", config["num_attention_heads"])
    for key in ("attention.key_length", "attention.value_length"):
        keys.expect(key, head_dim)
    source.rename(embedding | ({} if config["tie_word_embeddings"] else {"output": head}))
    source.rename({"output_norm": final_norm}, bias=True)
    return config | {"head_dim": head_dim, "layer_norm_eps": keys.number("attention.layer_norm_epsilon")}
