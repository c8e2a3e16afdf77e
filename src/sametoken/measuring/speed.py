"""Times an engine at one batch size."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import machine
from ..backends.interface import Limits
from ..engine.engine import Engine
from ..engine.request import Request
from ..errors import SametokenError
from ..llm import LLM
from ..models.network import Network
from ..request import SamplingParams


@dataclass(frozen=True)
class Speed:
    batch_size: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None  # None if every request had ended when the last got its first token
    tokens_per_second: float  # new tokens, prefill included
    first_token_seconds: float  # the median request's
    acceptance: float | None
    peak_bytes: int  # the process's resident memory at the end of the run: the weights and all that the run touched
    bandwidth_share: float | None  # in decoding: the target's matrices once a step, without drafts or the KV cache
    fma_share: float  # in prefill: the matrix products. Integer kernels can pass 1


@dataclass(frozen=True)
class _Phase:
    seconds: float
    num_steps: int
    num_tokens: int


def measure_limits(llm: LLM) -> Limits:
    return llm._engine.call(lambda engine: engine.runner.backend.measure_limits())


def measure(llm: LLM, prompts: Sequence[list[int]], params: SamplingParams, limits: Limits) -> Speed:
    """All the prompts at once, on a new engine with caching off. Decoding is what follows the last first token."""
    with llm._variant(max_num_seqs=len(prompts), prefix_cache=False) as variant:
        requests = variant._requests("prompt", list(prompts), params, variant._unpad)
        prefill, decode = _run_phases(variant, requests)
        peak_bytes = machine.resident_bytes()
    completions = [request.completion() for request in requests]
    if error := next((each.error for each in completions if each.error), None):
        raise SametokenError(error)
    network, num_prompt_tokens = llm._setup.target, sum(map(len, prompts))
    drafted, accepted = (sum(getattr(each.stats, name) for each in completions) for name in ("drafted", "accepted"))
    every_row, last_row, matrix_bytes = matrix_sizes(network)
    flops = 2 * (every_row * num_prompt_tokens + last_row * len(prompts))
    return Speed(
        batch_size=len(prompts),
        prefill_tokens_per_second=num_prompt_tokens / prefill.seconds,
        decode_tokens_per_second=decode.num_tokens / decode.seconds if decode.num_steps else None,
        tokens_per_second=(prefill.num_tokens + decode.num_tokens) / (prefill.seconds + decode.seconds),
        first_token_seconds=statistics.median(each.stats.first_token_seconds for each in completions),
        acceptance=accepted / drafted if drafted else None,
        peak_bytes=peak_bytes,
        bandwidth_share=(
            matrix_bytes * decode.num_steps / decode.seconds / limits.bytes_per_second if decode.num_steps else None
        ),
        fma_share=flops / prefill.seconds / limits.flops,
    )


def matrix_sizes(network: Network) -> tuple[int, int, int]:
    """The weights that every row is multiplied with, those that only rows with logits are, and the bytes of both."""
    decoder = network.decoder
    linears = [part for each in decoder.layers for part in (each.qkv, each.attention_out, each.mlp_in, each.mlp_out)]
    matrices = [linear.matrix for linear in (*linears, decoder.head)]
    sizes = [matrix.num_outputs * matrix.num_inputs for matrix in matrices]
    return sum(sizes[:-4]), sum(sizes[-4:]), sum(matrix.data.nbytes for matrix in matrices)


def _run_phases(llm: LLM, requests: list[Request]) -> tuple[_Phase, _Phase]:
    def run_while(condition: Callable[[], bool], engine: Engine) -> _Phase:
        start, num_steps, before = time.perf_counter(), 0, sum(len(request.picks) for request in requests)
        while engine.has_work and condition() and not interrupted.is_set():
            engine.step()
            num_steps += 1
        return _Phase(time.perf_counter() - start, num_steps, sum(len(request.picks) for request in requests) - before)

    def run(engine: Engine) -> tuple[_Phase, _Phase]:
        engine.submit(requests)
        prefill = run_while(lambda: not all(request.picks or request.finish_reason for request in requests), engine)
        return prefill, run_while(lambda: True, engine)

    interrupted = threading.Event()
    try:
        return llm._engine.call(run)
    finally:
        interrupted.set()  # after Ctrl-C, the engine's thread must not run on
