"""Times an engine at one batch size."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends import ops
from ...backends.interface import DeviceWeight, Limits
from ...engine.client import Collector, InlineClient
from ...engine.request import EngineRequest
from ...errors import SametokenError
from ...inputs import SamplingParams
from ...models.loaded_model import LoadedModel
from ...outputs import Stats
from ...runtime.loading import weight_bytes
from ...runtime.text import TextEngine
from ...utils import checks, machine


@dataclass(frozen=True)
class Speed:
    batch_size: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None  # None if every request had ended when the last got its first token
    tokens_per_second: float  # new tokens, prefill included
    first_token_seconds: float  # the median request's
    acceptance: float | None
    peak_bytes: int  # at the end of the run: the process's resident memory, or what the run holds of a GPU's
    bandwidth_share: float | None  # in decoding: the target's matrices once a step, without drafts or the KV cache
    fma_share: float  # in prefill: the matrix products. Integer kernels can pass 1
    integer_share: float | None = None  # the same, of the peak with bytes, if the products are of integers


@dataclass
class _Phase:
    seconds: float = 0.0
    num_steps: int = 0  # those that gave a token, as every step of decoding does
    num_tokens: int = 0


def measure_limits(engine: TextEngine) -> Limits:
    return engine.client.call(lambda core: core.runner.backend.measure_limits())


def measure(engine: TextEngine, prompts: Sequence[list[int]], params: SamplingParams, limits: Limits) -> Speed:
    """All the prompts at once, on a new core with caching off. Decoding is what follows the last first token."""
    free_before = engine.client.call(lambda core: core.runner.backend.available_bytes())
    core = engine.models.varied(max_num_seqs=len(prompts), prefix_cache=False).build_core()
    with contextlib.closing(core.runner.backend):
        inputs = engine.models.input_processor(core, engine.text)
        requests = []
        for index, token_ids in enumerate(prompts):
            with checks.naming(f"prompt {index}"):
                requests += inputs.text_requests(engine.encode(token_ids), params)
        prefill, decode, stats = _run_phases(InlineClient(core), requests)
        peak_bytes = machine.resident_bytes()
        if engine.config.is_on_gpu:
            peak_bytes = weight_bytes(engine.models.all) + max(free_before - core.runner.backend.available_bytes(), 0)
    num_prompt_tokens = sum(map(len, prompts))
    drafted, accepted = sum(each.drafted for each in stats), sum(each.accepted for each in stats)
    every_row, last_row, matrix_bytes = matrix_sizes(engine.models.target)
    flops = 2 * (every_row * num_prompt_tokens + last_row * len(prompts))
    return Speed(
        batch_size=len(prompts),
        prefill_tokens_per_second=num_prompt_tokens / prefill.seconds,
        decode_tokens_per_second=decode.num_tokens / decode.seconds if decode.num_steps else None,
        tokens_per_second=(prefill.num_tokens + decode.num_tokens) / (prefill.seconds + decode.seconds),
        first_token_seconds=statistics.median(each.first_token_seconds for each in stats),
        acceptance=accepted / drafted if drafted else None,
        peak_bytes=peak_bytes,
        bandwidth_share=(
            matrix_bytes * decode.num_steps / decode.seconds / limits.bytes_per_second if decode.num_steps else None
        ),
        fma_share=flops / prefill.seconds / limits.flops,
        integer_share=(
            flops / prefill.seconds / limits.integer_ops
            if limits.integer_ops and _has_integer_products(engine.models.target)
            else None
        ),
    )


def matrix_sizes(loaded: LoadedModel) -> tuple[int, int, int]:
    """The weights that every row is multiplied with, those that only rows with logits are, and the bytes of both.

    Of a layer's experts, it counts as many as one row uses.
    """
    products = [op for op in loaded.model.graph.ops if isinstance(op, ops.Linear)]
    every_row, logit_rows = (
        sum(op.x.width * op.out.width for op in products if op.x.rows == rows) for rows in ("tokens", "logit_rows")
    )
    num_bytes = sum(_num_bytes(loaded.weights[op.weight]) for op in products)
    for op in (op for op in loaded.model.graph.ops if isinstance(op, ops.Experts)):
        top_k, matrices = op.routes.width // 2, (op.gate_up, op.down)
        every_row += top_k * (3 if op.gated else 2) * op.out.width * op.down.shape[1]
        num_bytes += top_k * sum(_num_bytes(loaded.weights[each]) for each in matrices) // op.num_experts
    return every_row, logit_rows, num_bytes


def _has_integer_products(loaded: LoadedModel) -> bool:
    """By the largest of its layers' matrices."""
    products = [op for op in loaded.model.graph.ops if isinstance(op, ops.Linear) and op.x.rows == "tokens"]
    weight = loaded.weights[max(products, key=lambda op: op.x.width * op.out.width).weight]
    return hasattr(weight, "matrices") and all(each.multiplier().is_integer for each in weight.matrices)


def _num_bytes(weight: DeviceWeight) -> int:
    matrices = getattr(weight, "matrices", [weight])
    return sum(each.data.nbytes + (each.side.nbytes if hasattr(each, "side") else 0) for each in matrices)


def _run_phases(client: InlineClient, requests: list[EngineRequest]) -> tuple[_Phase, _Phase, list[Stats]]:
    prefill, decode, stats, unanswered = _Phase(), _Phase(), list[Stats](), set(requests)
    with Collector(client, stream=True) as collector:
        collector.add(requests)
        while collector.num_unfinished:
            phase, start = prefill if unanswered else decode, time.perf_counter()
            outputs = collector.get()
            phase.seconds += time.perf_counter() - start
            phase.num_steps += 1
            for output in outputs:
                if output.error:
                    raise SametokenError(output.error)
                phase.num_tokens += len(output.tokens)
                unanswered.discard(output.request)
                stats += [output.stats] if output.stats else []
    return prefill, decode, stats
