"""Masked pads at the start, in the middle or at the end of a prompt change no bit of any score."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sametoken.hf

NAME = "EleutherAI/gpt-neo-125m"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
pad = tokenizer.eos_token_id
options = {"max_new_tokens": 30, "pad_token_id": pad, "return_dict_in_generate": True, "output_scores": True}

for text in ("The weather today is", "".join(f"Item {number} is in the box. " for number in range(40))):
    ids = tokenizer(text).input_ids  # the second is longer than the model's local window
    plain = sametoken.hf.generate(model, torch.tensor([ids]), **options)
    for at in (0, len(ids) // 2, len(ids)):
        padded = torch.tensor([ids[:at] + [pad] * 5 + ids[at:]])
        output = sametoken.hf.generate(model, padded, attention_mask=(padded != pad).long(), **options)
        assert torch.equal(torch.cat(output.scores), torch.cat(plain.scores))
        print(f"{len(ids)} tokens, pads at {at}: {len(output.scores)} steps of identical scores")
