"""How a model is written down for its fingerprint. Users store fingerprints, so neither form may ever change."""

from typing import Any

from ..backends.cache_spec import Heads
from .families.whisper import WhisperEncoder
from .layers import MLP, Attention, EncoderAttention, Layer, LayerNorm, Linear, Module, ParallelLayer, PreNormLayer
from .model import Model

# The model types of the first release keep its form, which says how each stores its weights.
_FIRST_FORM_STORAGE: dict[str, dict[str, Any]] = {
    "gemma3_text": {"norm_weights_less_one": True},
    "gpt2": {"transposed": True},
    "gpt_neo": {},
    "gpt_neox": {"qkv_by_head": True},
    "gptj": {"adjacent_rotary_pairs": True},
    "llama": {},
    "mistral": {},
    "opt": {"num_unused_positions": 2},
    "phi3": {},
    "qwen2": {},
    "qwen3": {},
    "whisper": {"absent_zeros": [".k_proj.bias"]},
}


def serialize(model: Model) -> bytes:
    """All that the bits depend on, besides the values of the weights."""
    return ascii(_first_form(model) if model.model_type in _FIRST_FORM_STORAGE else _tree(model)).encode()


def _tree(module: Module) -> list[Any]:
    return [module.describe(), *map(_tree, module.children())]


def _first_form(model: Model) -> list[Any]:
    """An option that one of these types gains later needs an entry here, made only when the option is in use."""
    layer = model.layers[0]
    attention, mlp = layer.mixer, layer.ffn
    assert isinstance(attention, Attention)
    assert isinstance(mlp, MLP)
    always = {
        "names": _names(model, layer, attention, mlp),
        "vocab_size": model.vocab_size,
        "num_positions": model.max_position_embeddings,
        "width": model.hidden_size,
        "mlp_width": mlp.down_proj.in_features,
        "heads": _heads(attention.heads),
        "layers": [_attention(each) for each in model.modules() if isinstance(each, Attention)],
        "activation": mlp.activation,
        "gated": mlp.gated,
        "layer_norm": isinstance(layer.mixer_norm, LayerNorm),
        "norm_epsilon": layer.mixer_norm.eps,
        "qkv_bias": attention.qkv_proj.bias,
        "attention_out_bias": attention.o_proj.bias,
        "mlp_bias": mlp.down_proj.bias,
        "tied": model.tie_word_embeddings,
    }
    return _record(
        always,
        storage=_record(_FIRST_FORM_STORAGE[model.model_type]),
        head_bias=model.lm_head.bias,
        embedding_width=model.model_type == "opt" and model.embed_tokens.embedding_dim,
        embedding_scale=model.embedding_scale != 1 and model.embedding_scale,
        block=not isinstance(layer, PreNormLayer) and ("parallel" if isinstance(layer, ParallelLayer) else "norm last"),
        encoder=isinstance(model.encoder, WhisperEncoder) and _encoder(model.encoder),
    )


def _names(model: Model, layer: Layer, attention: Attention, mlp: MLP) -> list[Any]:
    (head,) = model.lm_head.out_features
    always = {
        "base": model.base_model_prefix,
        "tokens": model.embed_tokens.name,
        "layers": layer.mixer_norm.name.partition(".0.")[0],
        "attention_norm": _within_layer(layer.mixer_norm)[0],
        "qkv": _within_layer(attention.qkv_proj),
        "attention_out": _within_layer(attention.o_proj)[0],
        "mlp_norm": layer.ffn_norm and _within_layer(layer.ffn_norm)[0],
        "mlp_in": _within_layer(mlp.up_proj),
        "mlp_out": _within_layer(mlp.down_proj)[0],
        "final_norm": model.norm and model.norm.name,
    }
    rare = {}
    if isinstance(layer, PreNormLayer):
        rare["output_norms"] = _within_layer(layer.mixer_output_norm, layer.ffn_output_norm)
        if cross := layer.cross_attention:
            rare["cross_attention"] = _within_layer(layer.cross_attention_norm, *cross.children())
    return _record(
        always,
        positions=model.embed_positions and model.embed_positions.name,
        head=head != "lm_head" and head,
        head_norms=_within_layer(attention.q_norm, attention.k_norm),
        projections=[name for each in (model.project_in, model.project_out) if each for name in each.out_features],
        **rare,
    )


def _attention(attention: Attention) -> list[Any]:
    rope, rotary = attention.rope, None
    if rope:
        rotary = _record({"frequencies": list(rope.frequencies)} | ({} if rope.scale == 1 else {"scale": rope.scale}))
    return _record({"scale": attention.scale}, rotary=rotary, window=attention.sliding_window)


def _encoder(encoder: WhisperEncoder) -> list[Any]:
    attention, mlp = encoder.layers[0].mixer, encoder.layers[0].ffn
    assert isinstance(attention, EncoderAttention)
    assert isinstance(mlp, MLP)
    names = {"prefix": "encoder.", "convolutions": ["conv1", "conv2"], "positions": "embed_positions"}
    return _record(
        names | {"layers": "layers", "final_norm": "layer_norm"},
        num_bands=encoder.conv1.in_channels,
        length=encoder.embed_positions.num_embeddings,
        num_layers=len(encoder.layers),
        heads=_heads(attention.heads),
        mlp_width=mlp.down_proj.in_features,
    )


def _heads(heads: Heads) -> list[Any]:
    return _record({"num_queries": heads.num_heads, "num_kv": heads.num_kv_heads, "width": heads.head_dim})


def _within_layer(*modules: Any) -> list[str]:
    """The stored names of the first layer's modules, without that layer's prefix."""
    groups = (each.out_features if isinstance(each, Linear) else [each.name] for each in modules if each)
    return [name.partition(".0.")[2] for names in groups for name in names]


def _record(always: dict[str, Any], **if_set: Any) -> list[Any]:
    return sorted((always | {name: value for name, value in if_set.items() if value}).items())
