"""Writes a random checkpoint with Qwen3.5-0.8B's shapes and SmolLM2's tokenizer, for race.py and families.py.

    python benchmarks/random_qwen.py random-qwen3.5-0.8b

Undrafted, its speed is that of the real model, since no kernel's time depends on the values.
"""

import sys

import torch
import transformers
from common import SMALL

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
