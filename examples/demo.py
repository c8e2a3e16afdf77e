"""Unequal prompts in one batch with a draft model, each compared with its own run alone and undrafted."""

import sys

from sametoken import LLM, SamplingParams

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "I have three eggs, some rice and half an onion, and twenty minutes before I must leave. What can I cook?",
    "Describe the sea in one sentence.",
]
conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
params = [SamplingParams(max_tokens=48, temperature=temperature, seed=0) for temperature in (0, 0, 0.8, 0.8)]

with LLM(MODEL, draft=DRAFT, draft_tokens=3) as llm:
    together = llm.chat(conversations, params)
with LLM(MODEL, draft=None, prefix_cache=False) as llm:
    alone = [llm.chat(conversation, each)[0] for conversation, each in zip(conversations, params, strict=True)]

for question, batched, single in zip(QUESTIONS, together, alone, strict=True):
    verdict = "the same tokens and log-probabilities as alone" if batched == single else "DIFFERS from its run alone"
    print(f">>> {question}\n{batched.text}")
    print(f"[{batched.stats.accepted} of {len(batched.token_ids)} tokens came from the draft; {verdict}]\n")
sys.exit(together != alone)
