"""Few-shot prompts, padded on the right, on a float16 model: each row equals its run alone."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sametoken.hf

NAME = "EleutherAI/pythia-160m"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float16)
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="right", pad_token="<|endoftext|>")

shots = "".join(f"Question: What is {a} plus {b}?\nAnswer: {a + b}\n\n" for a in range(2, 6) for b in range(3, 7))
questions = ["2 plus 2", "one more than 9", "the sum of 3, 4 and 5", "6", "half of ten", "7 plus 1, less 1, plus 1"]
prompts = [f"{shots}Question: What is {question}?\nAnswer:" for question in questions]
options = {"max_new_tokens": 8, "min_new_tokens": 8}

batch = sametoken.hf.generate(model, **tokenizer(prompts, padding=True, return_tensors="pt"), **options)
for question, prompt, row in zip(questions, prompts, batch, strict=True):
    (alone,) = sametoken.hf.generate(model, **tokenizer(prompt, return_tensors="pt"), **options)
    assert torch.equal(row[-8:], alone[-8:])
    print(f"{question}: {tokenizer.decode(row[-8:])!r}")
