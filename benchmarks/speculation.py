"""sametoken against itself: the controller beside every fixed draft length, and lookup on editing prompts.

    python benchmarks/speculation.py controller --prompts chat.jsonl
    python benchmarks/speculation.py editing

The settings take turns, one batch of prompts each, and every repeat starts with new engines.
"""

import argparse
import contextlib
import statistics
import time
from typing import Any

import numpy as np

from sametoken import LLM, Completion, SamplingParams
from sametoken.measuring.workloads import load_conversations

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
NUM_TOKENS = 128
FIXED_LENGTHS = (1, 2, 3, 4)


def take_turns(
    llm: LLM, settings: dict[str, Any], conversations: list[Any], concurrency: int, params: SamplingParams
) -> dict[str, tuple[float, list[Completion]]]:
    """Each setting's seconds and completions, which must all be the same."""
    seconds, results = dict.fromkeys(settings, 0.0), {name: [] for name in settings}
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(llm._variant(**options)) for name, options in settings.items()}
        for first in range(0, len(conversations), concurrency):
            for name, engine in engines.items():
                start = time.perf_counter()
                results[name] += engine.chat(conversations[first : first + concurrency], params)
                seconds[name] += time.perf_counter() - start
    if any(each != results["no draft"] for each in results.values()):
        raise RuntimeError("the outputs differ")
    return {name: (seconds[name], results[name]) for name in settings}


def controller(arguments: argparse.Namespace) -> None:
    params = SamplingParams(max_tokens=NUM_TOKENS, min_tokens=NUM_TOKENS)
    settings = {"controller": {}, "no draft": {"drafts": ()}}
    with LLM(MEDIUM, draft=SMALL) as llm:
        draft = llm._setup.networks[1]
        if arguments.useless:  # no lookup, and a draft whose every logit is zero
            zeros = np.zeros(draft.architecture.width, np.float32)
            llm._engine.call(lambda engine: engine.runner.backend.load_vector(zeros, draft.decoder.final_norm.weight))
            settings["controller"] = {"drafts": [draft]}
        else:
            settings |= {f"fixed {n}": {"draft_tokens": n, "drafts": ["lookup", draft]} for n in FIXED_LENGTHS}
        for concurrency in arguments.concurrency:
            conversations = (load_conversations(arguments.prompts) * 4)[: max(8, concurrency)]
            repeats = [take_turns(llm, settings, conversations, concurrency, params) for _ in range(arguments.repeats)]
            rates = {n: len(conversations) * NUM_TOKENS / statistics.median(r[n][0] for r in repeats) for n in settings}
            ratio = rates["controller"] / max(rate for name, rate in rates.items() if name != "controller")
            listed = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
            print(
                f"x{concurrency}: {ratio:.2f}x ({listed})  [bar: 0.95x, {'met' if ratio >= 0.95 else 'MISSED'}]",
                flush=True,
            )


def editing(arguments: argparse.Namespace) -> None:
    settings, ratios = {"lookup": {}, "no draft": {"drafts": ()}}, []
    with LLM(LARGE, draft="lookup") as llm:
        for _ in range(arguments.repeats):
            runs = take_turns(llm, settings, load_conversations("editing"), 1, SamplingParams(max_tokens=NUM_TOKENS))
            fast, slow = (
                sum(c.stats.total_seconds - c.stats.first_token_seconds for c in runs[n][1]) for n in settings
            )
            ratios.append(slow / fast)
    ratio = statistics.median(ratios)
    print(f"lookup on editing, decoding only: {ratio:.2f}x  [bar: 2.5x, {'met' if ratio >= 2.5 else 'MISSED'}]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("controller", "editing"))
    parser.add_argument("--prompts", default="chat", help="a built-in set or a file")
    parser.add_argument("--concurrency", type=int, nargs="+", default=(1, 2, 4, 8, 32))
    parser.add_argument("--useless", action="store_true", help="give the controller a draft that is never right")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    (controller if arguments.part == "controller" else editing)(arguments)


if __name__ == "__main__":
    main()
