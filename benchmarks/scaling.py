"""Whether time and memory grow faster than the arithmetic, with ten times the requests or ten times the prompt.

    python benchmarks/scaling.py

Each run is a process of its own, with the default settings and prompts of random tokens.
"""

import multiprocessing
import time

import numpy as np
from common import SMALL, verdict

from sametoken import LLM, SamplingParams
from sametoken.entrypoints.measuring.speed import matrix_sizes
from sametoken.utils import machine

NUM_NEW_TOKENS = 8
CASES = {"requests": ((100, 16), (1000, 16)), "prompt tokens": ((1, 400), (1, 4000))}  # requests, and tokens in each


def measure(num_requests: int, length: int) -> tuple[float, float, float]:
    """Multiplications, seconds, and bytes beyond those of the loaded model. An engine gives none back."""
    with LLM(SMALL) as llm:
        llm.generate([1], SamplingParams(max_tokens=2))
        target, loaded = llm._engine.models.target, machine.resident_bytes()
        prompts = np.random.default_rng(0).integers(100, 40000, (num_requests, length)).tolist()
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=NUM_NEW_TOKENS, ignore_eos=True))
        seconds, memory = time.perf_counter() - start, machine.resident_bytes() - loaded
    (every_row, logit_row, _), model, rows = matrix_sizes(target), target.model, length + NUM_NEW_TOKENS - 1
    attention = rows * (rows + 1) // 2 * model.cost().per_key
    multiplications = num_requests * (rows * every_row + NUM_NEW_TOKENS * logit_row + attention)
    return multiplications, seconds, memory


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, sizes in CASES.items():
            small, large = np.median([[pool.apply(measure, size) for size in sizes] for _ in range(3)], axis=0)
            work, seconds, memory = large / small
            print(
                f"10x the {name}: {work:.1f}x the arithmetic, {seconds:.1f}x the time ({large[1]:.1f} s),"
                f" {memory:.1f}x the memory ({large[2] / 1e6:.0f} MB)",
                verdict("no more than the arithmetic", max(seconds, memory) <= work),
                flush=True,
            )


if __name__ == "__main__":
    main()
