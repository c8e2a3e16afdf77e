"""Races transformers on a GPU, with a random model of Llama 3.2 1B's shape that it makes offline.

    python -m benchmarks.gpu

The task is editing. The model has random weights, but its output head is its embedding in another order, so greedy
decoding continues any token with a fixed text. A prompt is such a text with a wrong token here and there, and the model
writes it out again without them. So lookup drafts are accepted up to each mistake, as in real editing.

Throughput includes prefill. transformers runs in 16 bits throughout, and it drafts only for one sequence.
The command fails if any output differs, or a bar is missed.
"""

import argparse
import contextlib
import copy
import functools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from sametoken import LLM, Completion, SametokenError, SamplingParams
from sametoken.backends.cuda.device import find_gpu
from sametoken.entrypoints.measuring.speed import matrix_sizes, measure_limits

from .turns import take_turns, verdict

BANDWIDTH_BAR, THROUGHPUT_BAR, DRAFT_BAR, DRAFT_BAR_BATCH = 0.7, 2.0, 1.5, 8
FORMATS = {"16 bits": None, "int4": "int4"}
PLAIN, DRAFTED, PEER, DRAFTED_PEER = "sametoken", "sametoken, drafts", "transformers", "transformers, drafts"

_TOKENS_PER_MISTAKE = 12  # on average
_EMBEDDING_STD = 4.0  # more than all the layers add to it
_TOP_LOGIT = 16.0  # at most. The next token is then far ahead, but its log-probability still depends on every layer

Prompts = Sequence[list[int]]


@dataclass(frozen=True)
class Sizes:
    hidden_size: int = 2048
    num_layers: int = 16
    num_heads: int = 32
    vocab_size: int = 128256
    num_tokens: int = 128  # of a text, and so of an output
    batch_sizes: tuple[int, ...] = (1, 8, 32)
    ragged_tokens: tuple[int, ...] = (1, 17, 130, 700, 4000)
    cache_tokens: int = 16384


def write_model(folder: Path, sizes: Sizes, torch_device: str) -> list[int]:
    """Returns the order in which the model writes the vocabulary."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=sizes.hidden_size,
        intermediate_size=4 * sizes.hidden_size,
        num_hidden_layers=sizes.num_layers,
        num_attention_heads=sizes.num_heads,
        num_key_value_heads=sizes.num_heads // 4,
        vocab_size=sizes.vocab_size,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=None,
    )
    order = random.Random(0).sample(range(sizes.vocab_size), sizes.vocab_size)
    with torch.device(torch_device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        embedding = model.model.embed_tokens.weight.normal_(std=_EMBEDDING_STD)
        model.lm_head.weight[order[1:] + order[:1]] = embedding[order] * (
            _TOP_LOGIT / _EMBEDDING_STD / sizes.hidden_size
        )
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(sizes.vocab_size)}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return order


def editing_prompts(order: list[int], sizes: Sizes) -> list[list[int]]:
    """Each is a text of its own with some mistakes, and then the text's first token again."""
    draw, length = random.Random(0), sizes.num_tokens
    texts = [order[index * length : (index + 1) * length] for index in range(max(sizes.batch_sizes))]
    return [
        [*(each if draw.randrange(_TOKENS_PER_MISTAKE) else draw.choice(order) for each in text), text[0]]
        for text in texts
    ]


def with_lookup(llm: LLM) -> LLM:
    """A second engine on the same weights."""
    drafted = copy.copy(llm)
    drafted._engine = llm._engine.variant(drafts=["lookup"])
    return drafted


def check(what: str, bar: str, is_met: bool) -> bool:
    print(f"    {what} {verdict(bar, is_met)}", flush=True)
    return is_met


class Race:
    """One format of the weights against transformers. Each method prints its figures, and says if all is well."""

    def __init__(self, plain: LLM, drafted: LLM, peer: Any, prompts: Prompts, num_tokens: int, repeats: int) -> None:
        self._plain, self._drafted, self._peer, self._prompts, self._repeats = plain, drafted, peer, prompts, repeats
        self._params = SamplingParams(max_tokens=num_tokens)
        self._num_tokens = num_tokens
        self.alone = [plain.generate([prompt], self._params)[0] for prompt in prompts]

    def bandwidth(self) -> bool:
        """A step of one sequence reads each matrix once. The cache is left out of the count."""
        runs = [self._plain.generate(self._prompts[:1], self._params)[0].stats for _ in range(self._repeats)]
        seconds = statistics.median(each.total_seconds - each.first_token_seconds for each in runs)
        rate, limit = (self._num_tokens - 1) / seconds, measure_limits(self._plain._engine).bytes_per_second
        share = rate * matrix_sizes(self._plain._engine.models.target)[2] / limit
        what = f"decoding one sequence: {rate:.0f} tokens/s, {share:.0%} of the measured {limit / 1e9:.0f} GB/s"
        return check(what, f"{BANDWIDTH_BAR:.0%}", share >= BANDWIDTH_BAR)

    def throughput(self, size: int) -> bool:
        prompts, alone = self._prompts[:size], self.alone[:size]
        sides: dict[str, Callable[[], list[Any]]] = {
            PLAIN: functools.partial(self._plain.generate, prompts, self._params),
            DRAFTED: functools.partial(self._drafted.generate, prompts, self._params),
            PEER: functools.partial(self._generate_with_peer, prompts),
        }
        if size == 1:
            sides[DRAFTED_PEER] = functools.partial(self._generate_with_peer, prompts, prompt_lookup_num_tokens=10)
        turns = take_turns([functools.partial(_timed, side) for side in sides.values()], 1 + self._repeats)
        rates, outputs = {}, {}
        for name, (warm_up, *timed) in zip(sides, turns, strict=True):
            rates[name] = size * self._num_tokens / statistics.median(seconds for seconds, _ in timed)
            outputs[name] = [each for _, each in (warm_up, *timed)]
        stats = [completion.stats for each in outputs[DRAFTED] for completion in each]
        accepted, drafted = sum(each.accepted for each in stats), sum(each.drafted for each in stats)

        print(f"  batch {size}", *(f"    {name}: {rate:.0f} tokens/s" for name, rate in rates.items()), sep="\n")
        is_same = all(each == alone for name in (PLAIN, DRAFTED) for each in outputs[name])
        tokens = [each.token_ids for each in alone]
        is_same_task = all(each == tokens for name in outputs.keys() - {PLAIN, DRAFTED} for each in outputs[name])
        ratio, gain = rates[PLAIN] / rates[PEER], rates[DRAFTED] / rates[PLAIN]
        results = [
            check("tokens and log-probabilities", "all as alone", is_same),
            check("transformers' tokens", "the same", is_same_task),
            check(f"without drafts: {ratio:.2f}x transformers", f"{THROUGHPUT_BAR}x", ratio >= THROUGHPUT_BAR),
        ]
        if DRAFTED_PEER in rates:
            print(f"    with drafts: {rates[DRAFTED] / rates[DRAFTED_PEER]:.2f}x transformers")
        what = f"drafts gain {gain:.2f}x, with {accepted} of {drafted} tokens accepted"
        if size == DRAFT_BAR_BATCH:
            results.append(check(what, f"{DRAFT_BAR}x", gain >= DRAFT_BAR))
        else:
            print(f"    {what}")
        return all(results)

    def _generate_with_peer(self, prompts: Prompts, **options: Any) -> list[list[int]]:
        ids = torch.tensor(prompts, device=self._peer.device)
        options |= {"max_new_tokens": self._num_tokens, "do_sample": False, "pad_token_id": 0}
        generated = self._peer.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return [each[ids.shape[1] :][: self._num_tokens] for each in generated.tolist()]


def _timed(generate: Callable[[], list[Any]]) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    outputs = generate()
    return time.perf_counter() - start, outputs


def equals_cpu(llm: LLM, reference: LLM, order: list[int], sizes: Sizes) -> bool:
    """With prompts that are long enough for every schedule of the products and of attention."""
    prompts = [(order[: sizes.num_tokens] * length)[:length] for length in sizes.ragged_tokens]
    params = SamplingParams(max_tokens=sizes.num_tokens // 4, temperature=0.9, top_p=0.9, seed=0, top_logprobs=2)
    expected: list[Completion] = reference.generate(prompts, params)
    is_same = not any(each.error for each in expected) and llm.generate(prompts, params) == expected
    return check("a ragged, sampled and drafted batch", "the CPU's bits", is_same)


def run(sizes: Sizes, device: str, torch_device: str, repeats: int) -> bool:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        order = write_model(Path(folder), sizes, torch_device)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(torch_device)
        for name, quantize in FORMATS.items():
            print(name, flush=True)
            options = {"draft": None, "prefix_cache": False, "cache_tokens": sizes.cache_tokens, "quantize": quantize}
            with contextlib.ExitStack() as stack:
                plain = stack.enter_context(LLM(folder, device=device, **options))
                drafted = stack.enter_context(with_lookup(plain))
                with LLM(folder, **options) as reference:
                    results.append(equals_cpu(drafted, reference, order, sizes))
                race = Race(plain, drafted, peer, editing_prompts(order, sizes), sizes.num_tokens, repeats)
                results += [race.bandwidth(), *map(race.throughput, sizes.batch_sizes)]
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--find", action="store_true", help="Only print the GPU's name, or fail if there is none")
    arguments = parser.parse_args()
    try:
        print(find_gpu(arguments.device).model, flush=True)
    except SametokenError as error:
        sys.exit(str(error))
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU, so transformers cannot race. Install a build for CUDA")
    if not arguments.find:
        transformers.logging.disable_progress_bar()
        sys.exit(not run(Sizes(), arguments.device, arguments.device, arguments.repeats))


if __name__ == "__main__":
    main()
