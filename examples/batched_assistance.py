"""An assistant model on a batch, with scores, hidden states and attentions."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sametoken.hf

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
assistant = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left", pad_token="<|endoftext|>")
inputs = tokenizer(["The capital of France is", "Once upon a time,", "Water"], padding=True, return_tensors="pt")
options = {"max_new_tokens": 24, "stop_strings": ["."], "tokenizer": tokenizer, "return_dict_in_generate": True}
options |= {"output_scores": True, "output_hidden_states": True, "output_attentions": True}

plain = sametoken.hf.generate(model, **inputs, **options)
for draft in (model, assistant):
    output = sametoken.hf.generate(model, **inputs, assistant_model=draft, num_assistant_tokens=3, **options)
    assert torch.equal(output.sequences, plain.sequences)
    assert torch.equal(torch.stack(output.scores), torch.stack(plain.scores))
print(*tokenizer.batch_decode(output.sequences, skip_special_tokens=True), sep="\n")
print("the second step's first layer:", output.hidden_states[1][0].shape, output.attentions[1][0].shape)
