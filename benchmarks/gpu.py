"""The GPU backend against transformers, on a random Llama of 1.2 billion parameters that it makes offline.

    python -m benchmarks.gpu

Random weights give drafts nothing to guess, so this times plain batched decoding, prefill included. The prompts'
log-probabilities are also compared with float32, beside transformers' own in bfloat16.
"""

import argparse
import functools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from sametoken import LLM, SamplingParams

from .turns import take_turns, verdict

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
BATCH_SIZES, PROMPT_TOKENS, NEW_TOKENS, BAR = (1, 8, 32), 128, 128, 2.0
RAGGED_TOKENS, CACHE_TOKENS = (1, 17, 130, 700, 4000), 8192


def write_model(folder: Path, device: str) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, max_position_embeddings=8192)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(config.vocab_size)}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))


def race(llm: LLM, model: Any, prompts: list[list[int]], repeats: int) -> bool:
    is_met, params = True, SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True)

    def ours(prompts: list[list[int]]) -> list[Any]:
        return [(each.token_ids, each.logprobs) for each in llm.generate(prompts, params)]

    def theirs(prompts: list[list[int]]) -> list[Any]:
        ids = torch.tensor(prompts, device=model.device)
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT_TOKENS:].tolist()

    engines: dict[str, Callable[[list[list[int]]], list[Any]]] = {"sametoken": ours, "transformers": theirs}
    alone = {name: [generate([prompt])[0] for prompt in prompts] for name, generate in engines.items()}

    def turn(name: str, size: int) -> tuple[float, int]:
        """Tokens a second, and how many outputs were those of the run alone."""
        start = time.perf_counter()
        outputs = engines[name](prompts[:size])
        rate = size * NEW_TOKENS / (time.perf_counter() - start)
        return rate, sum(a == b for a, b in zip(outputs, alone[name], strict=False))

    for size in BATCH_SIZES:
        sides = [functools.partial(turn, name, size) for name in engines]
        turns = dict(zip(engines, take_turns(sides, repeats), strict=True))
        medians = {name: statistics.median(rate for rate, _ in each) for name, each in turns.items()}
        same = {name: sum(count for _, count in each) for name, each in turns.items()}
        print(f"batch {size}")
        for name, rate in medians.items():
            print(f"    {name}: {rate:.0f} tokens/s, {same[name]} of {size * repeats} as alone")
        ratio, is_same = medians["sametoken"] / medians["transformers"], same["sametoken"] == size * repeats
        print(f"    {ratio:.2f}x {verdict(f'{BAR}x', ratio >= BAR)} {verdict('all as alone', is_same)}", flush=True)
        is_met &= ratio >= BAR and is_same
    return is_met


def ragged(llm: LLM, folder: str, device: str) -> bool:
    """The model is its own draft. Alone, a prompt is read in other chunks, since nothing shares the step."""
    draw = random.Random(1)
    prompts = [draw.choices(range(3, SIZES["vocab_size"]), k=length) for length in RAGGED_TOKENS]
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, temperature=0.8, top_p=0.9, seed=0)
    alone = [llm.generate(prompt, params)[0] for prompt in prompts]
    for length, each in zip(RAGGED_TOKENS, alone, strict=True):
        seconds = each.stats.total_seconds - each.stats.first_token_seconds
        print(f"sampling after {length} tokens: {(NEW_TOKENS - 1) / seconds:.0f} tokens/s")
    with LLM(folder, draft=folder, draft_tokens=3, device=device, cache_tokens=CACHE_TOKENS) as drafted:
        is_same = drafted.generate(prompts, params) == alone
    print("a ragged, sampled and drafted batch", verdict("all as alone", is_same))
    return is_same


@torch.no_grad()
def compare(llm: LLM, model: Any, prompts: list[list[int]]) -> bool:
    """The log-probabilities of the prompts' own tokens. It leaves the model in float32."""
    ids = torch.tensor(prompts, device=model.device)

    def logprobs() -> Any:
        return model(ids).logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0].cpu()

    ours, theirs = torch.tensor([score.logprobs for score in llm.score(prompts)]), logprobs()
    model.float()
    errors = [float((each - logprobs()).square().mean().sqrt()) for each in (ours, theirs)]
    shown = "sametoken {:.4f}, transformers {:.4f}".format(*errors)
    print(f"RMS error against float32: {shown} {verdict('no larger', errors[0] <= errors[1])}")
    return errors[0] <= errors[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    draw = random.Random(0)
    prompts = [draw.choices(range(3, SIZES["vocab_size"]), k=PROMPT_TOKENS) for _ in range(max(BATCH_SIZES))]
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), arguments.device)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(arguments.device)
        options = {"draft": None, "prefix_cache": False, "cache_tokens": CACHE_TOKENS}
        with LLM(folder, device=arguments.device, **options) as llm:
            print(f"{model.num_parameters() / 1e9:.2f} billion parameters", flush=True)
            met = race(llm, model, prompts, arguments.repeats), ragged(llm, folder, arguments.device)
            sys.exit(not all([*met, compare(llm, model, prompts[:4])]))


if __name__ == "__main__":
    main()
