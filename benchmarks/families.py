"""Experts and recurrent layers at full size: fidelity, the guarantee, bandwidth and memory.

    python benchmarks/random_qwen.py random-qwen3.5-0.8b
    python benchmarks/families.py --prompts chat.jsonl

Run it on an idle machine. Each line ends with its bar and whether it was met. race.py has the race.
"""

import argparse
import random
import resource
import statistics

from common import EXPERTS, RANDOM_QWEN, vary
from engine import decode_against_bandwidth, report

from sametoken import LLM, SamplingParams
from sametoken.backends.cache_spec import pages_for
from sametoken.entrypoints.measuring.workloads import load_conversations

PROMPT_TOKENS, NUM_CHATS, NUM_TOKENS = 4000, 32, 64


def memory_and_second_turn() -> None:
    """In this process, so it comes first."""
    prompt = random.Random(0).choices(range(3, 40000), k=PROMPT_TOKENS)
    with LLM(RANDOM_QWEN) as llm:
        (first,) = llm.generate(prompt, SamplingParams(max_tokens=100, ignore_eos=True))
        peak, target = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, llm._engine.models.target
        backend, layout = llm._engine.client.call(lambda core: core.runner.backend), target.model.cache_layout
        pages = pages_for(PROMPT_TOKENS + 100) * sum(map(backend.page_bytes, layout.groups))
        states = 4 * backend.slot_bytes(layout.states)  # its own, and three snapshots
        weights = sum(each.num_bytes for each in llm._engine.models.all)
        parts = f"{weights / 1e9:.2f} of weights, {pages / 1e9:.2f} of pages and {states / 1e9:.2f} of states"
        limit = 1.1 * (weights + pages + states) + 4e8
        report(f"peak memory: {peak / 1e9:.2f} GB, with {parts}", f"{limit / 1e9:.2f} GB", peak <= limit)
        (second,) = llm.generate(prompt + first.token_ids + prompt[:20], SamplingParams(max_tokens=1))
        num_again = PROMPT_TOKENS + 100 - second.stats.cached_tokens
        report(f"second turn: {num_again} tokens computed besides the new ones", "64", num_again <= 64)


def real_weights(prompts: str) -> None:
    import torch
    import transformers

    chats, params = load_conversations(prompts)[:NUM_CHATS], SamplingParams(max_tokens=NUM_TOKENS)
    with LLM(EXPERTS, draft="self", draft_tokens=3, max_num_seqs=8) as llm:
        drafted = llm.chat(chats, params)
        with vary(llm, drafts=(), prefix_cache=False, max_num_seqs=1) as plain:
            alone = plain.chat(chats, params)
    num_same = sum(a == b for a, b in zip(drafted, alone, strict=True))
    accepted, proposed = (sum(getattr(each.stats, name) for each in drafted) for name in ("accepted", "drafted"))
    text = f"drafted at batch 8: {num_same} of {len(chats)} as alone, {accepted} of {proposed} draft tokens accepted"
    report(text, f"{NUM_CHATS}", num_same == NUM_CHATS)
    model, errors = transformers.AutoModelForCausalLM.from_pretrained(EXPERTS, dtype=torch.float32), []
    for each in alone:
        with torch.no_grad():
            logits = model(torch.tensor([each.prompt_token_ids + each.token_ids[:-1]])).logits[0]
        theirs = logits[-len(each.token_ids) :].log_softmax(-1).gather(1, torch.tensor(each.token_ids)[:, None])
        errors += (theirs[:, 0] - torch.tensor(each.logprobs)).abs().tolist()
    text = f"{len(errors)} log-probabilities against transformers: at most {max(errors):.1e}"
    report(f"{text}, median {statistics.median(errors):.1e}", "1e-3", max(errors) <= 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", required=True, help=f"a file of at least {NUM_CHATS} conversations")
    arguments = parser.parse_args()
    memory_and_second_turn()
    for name in (EXPERTS, RANDOM_QWEN):
        for quantize in (None, "int8"):
            print(name, quantize or "in 16 bits")
            with LLM(name, draft=None, quantize=quantize) as llm:
                decode_against_bandwidth(llm, 0.75)
    real_weights(arguments.prompts)
