"""Puts a tiny random model of every causal and sequence-to-sequence class in transformers through the drop-in.

    python -m tests.architectures [MODEL_TYPE ...]

A right-padded batch with an assistant must equal each row alone, bit for bit, and transformers' own greedy tokens.
"""

import contextlib
import copy
import inspect
import sys
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto import modeling_auto

from sametoken import SametokenError, hf
from tests.support.batches import padded
from tests.support.engines import random_prompt

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
ROWS = [random_prompt(length, length) for length in (3, 12, 7)]
OPTIONS = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
OPTIONS |= {"eos_token_id": None, "pad_token_id": 0, "num_beams": 1}
MAX_PARAMETERS = 60_000_000

_SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth"
    " num_encoder_layers num_experts_per_tok moe_topk top_k_experts moe_k num_selected_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads attention_heads"
    " decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"
    " num_encoder_attention_heads num_decoder_attention_heads linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace n_groups",
    8: "rotary_dim mamba_n_heads mamba_num_heads",
    16: "head_dim d_kv d_head mamba_d_head mamba_head_dim mamba_d_state ssm_state_size hidden_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width embedding_dim"
    " attention_hidden_size q_lora_rank kv_lora_rank",
    128: "intermediate_size d_ff dff ffn_dim n_inner d_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size"
    " ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dim_ff"
    " expert_ffn_hidden_size mamba_d_ssm",
    320: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
# What these need besides, to be valid at such sizes.
SETTINGS = {
    "bailing_hybrid": _HYBRID,
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 128},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kimi_linear": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"axial_pos_embds_dim": (32, 32), "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 9, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")


def shrunk(config, kept):
    """Made anew, so that what it derives from its sizes follows. The settings in `kept` stay as they are."""
    values, parameters = {}, inspect.signature(type(config)).parameters
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = shrunk(value, kept)
        elif name in SIZES and name in parameters and name not in kept and (type(value) is int or "expert" in name):
            values[name] = SIZES[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            values[name] = 0 if name == "pad_token_id" else 1
    return type(config)(**values | SETTINGS.get(config.model_type, {}))


def runnable(kind, model_type):
    """A model, and what transformers generates with it for each row alone. None if no way of shrinking it runs."""
    for kept in ((), _LAYER_COUNTS, ("head_dim",), ("head_dim", *_LAYER_COUNTS)):
        with contextlib.suppress(Exception):
            config, make = (
                shrunk(transformers.AutoConfig.for_model(model_type), kept),
                getattr(transformers, KINDS[kind][model_type]),
            )
            if not isinstance(config, make.config_class):
                config = config.get_text_config()
            if kind == "causal" and hasattr(config, "is_decoder"):
                config.is_decoder = True
            with torch.device("meta"):
                assert make(copy.deepcopy(config)).num_parameters() < MAX_PARAMETERS
            torch.manual_seed(0)
            model = make(config).eval()
            model.generation_config.decoder_start_token_id = 1 if kind == "seq2seq" else None
            outputs = [model.generate(**padded([row]), **OPTIONS) for row in ROWS]
            assert all(torch.cat(each.logits).isfinite().any() for each in outputs)
            return model, outputs
    return None


def check(kind, model_type):
    """The outcome, and its cause if that is not "native" or "fallback"."""
    if not (found := runnable(kind, model_type)):
        return "not runnable", ""
    (model, expected), assistant = found, copy.deepcopy(found[0])
    try:
        batch = hf.generate(model, **padded(ROWS, "right", 0), assistant_model=assistant, **OPTIONS)
        alone = [hf.generate(model, **padded([row]), **OPTIONS) for row in ROWS]
    except Exception as error:
        return "refused" if isinstance(error, SametokenError) else "error", repr(error)
    for row, (ours, theirs) in enumerate(zip(alone, expected, strict=True)):
        logits, count = torch.cat(ours.logits), len(ours.logits)
        if not torch.equal(torch.stack(batch.logits)[:, row], logits):
            return "wrong", "the batch differs from a row alone"
        if not torch.equal(batch.sequences[row, -count:], theirs.sequences[0, -count:]):
            return "wrong", "the tokens differ from transformers'"
        if not torch.allclose(logits, torch.cat(theirs.logits), atol=1e-4):
            return "wrong", "the logits differ from transformers'"
    return "native" if model in hf.converted._converted else "fallback", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for kind, names in KINDS.items():
        for model_type in (name for name in names if name in (sys.argv[1:] or names)):
            outcome, cause = check(kind, model_type)
            counts[outcome] += 1
            print(kind, model_type, outcome, cause[:200], flush=True)
    print(dict(counts))
    num_passed = counts["native"] + counts["fallback"]
    sys.exit(bool(counts["wrong"] or num_passed < 0.95 * (counts.total() - counts["not runnable"])))
