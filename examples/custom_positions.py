"""Generation continues from the caller's position ids, alone, in a batch and with a draft."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sametoken.hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), AutoTokenizer.from_pretrained(NAME)
prompts = tokenizer(["The cat sat on the mat", "One two three four five six"], return_tensors="pt").input_ids
given = torch.tensor([[0, 0, 1, 2, 2, 2], [0, 1, 2, 3, 4, 5]])

# The reference recomputes everything for each token. Without the mask, it would read these as packed sequences.
expected, positions = prompts[:1], given[:1]
for _ in range(10):
    logits = model(expected, attention_mask=torch.ones_like(expected), position_ids=positions).logits
    expected = torch.cat([expected, logits[:, -1:].argmax(-1)], dim=1)
    positions = torch.cat([positions, positions[:, -1:] + 1], dim=1)

for name, num_rows, draft in (("alone", 1, None), ("in a batch", 2, None), ("drafted", 2, model)):
    output = sametoken.hf.generate(
        model, prompts[:num_rows], position_ids=given[:num_rows], assistant_model=draft, max_new_tokens=10
    )
    assert torch.equal(output[0], expected[0])
    print(f"{name}: {tokenizer.decode(output[0])!r}")
