"""`sametoken.hf.generate` against `model.generate` on one padded batch of 8.

python benchmarks/drop_in.py --prompts chat.jsonl
"""

import argparse
import statistics
import time

import torch
from common import SMALL, verdict
from transformers import AutoModelForCausalLM, AutoTokenizer

import sametoken.hf
from sametoken.entrypoints.measuring.workloads import load_conversations
from sametoken.hf import converted

NUM_REPEATS = 3
NUM_NEW_TOKENS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", default="chat", help="a built-in set or a file")
    conversations = load_conversations(parser.parse_args().prompts)[:8]
    tokenizer = AutoTokenizer.from_pretrained(SMALL, padding_side="left")
    inputs = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
    options = {**inputs, "max_new_tokens": NUM_NEW_TOKENS, "min_new_tokens": NUM_NEW_TOKENS}
    for dtype in (torch.bfloat16, torch.float32):
        model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype)
        runs = (type(model).generate, sametoken.hf.generate)
        for generate in runs:
            generate(model, **inputs, max_new_tokens=2)  # converts the model, and warms both up
        seconds: list[list[float]] = [[], []]
        for _ in range(NUM_REPEATS):
            for generate, times in zip(runs, seconds, strict=True):
                converted.convert(model, "cpu").idle_cores.clear()  # no cached prefixes
                start = time.perf_counter()
                generate(model, **options)
                times.append(time.perf_counter() - start)
        theirs, ours = (len(conversations) * NUM_NEW_TOKENS / statistics.median(times) for times in seconds)
        ratio = ours / theirs
        print(f"{dtype}: {ours:.0f} against {theirs:.0f} tokens/s, {ratio:.2f}x", verdict("3x", ratio >= 3), flush=True)


if __name__ == "__main__":
    main()
