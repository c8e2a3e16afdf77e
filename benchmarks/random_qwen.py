"""Writes a random checkpoint with Qwen3.5-0.8B's shapes and SmolLM2's tokenizer, for race.py and families.py.

    python benchmarks/random_qwen.py random-qwen3.5-0.8b

It has an MTP layer, as the real one has. Undrafted, its speed is that of the real model, since no
kernel's time depends on the values.
"""

import sys
from pathlib import Path

import torch
import transformers
from common import SMALL
from safetensors.torch import load_file, save_file

SHAPES = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    config = transformers.Qwen3_5TextConfig(**SHAPES, eos_token_id=tokenizer.eos_token_id)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    tokenizer.save_pretrained(sys.argv[1])
    tensors, size = load_file(path := Path(sys.argv[1], "model.safetensors")), config.hidden_size
    head = {"layers.0" + name.partition("layers.23")[2]: each for name, each in tensors.items() if "layers.23." in name}
    head |= {f"{name}.weight": torch.zeros(size) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["fc.weight"] = torch.randn(size, 2 * size) * config.initializer_range
    save_file(
        tensors | {f"mtp.{name}": each.bfloat16().clone() for name, each in head.items()},
        new := path.with_suffix(".new"),
    )
    new.replace(path)
