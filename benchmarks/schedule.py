"""Simulates a decoding step of an 8B Llama on many cores, from times that are measured on one.

    python benchmarks/schedule.py [--threads 32] [--sequences 1 16] [--weights bfloat16 int8 int4] [--context 1024]

The engine is the real one, with its default options, and builds its steps and tasks for that many threads. Its 32
layers share one layer's random weights, which are still too large for a cache. It samples with Llama 3's settings.

Measured: each task, in order on one thread; the Python of a step; and the same pass as built for one thread.
Simulated: the policy of `kernels/dispatch.py`, with an assumed time for a cache line to pass between cores.
Left out: memory bandwidth, of which each core keeps what it had alone; activations that another core wrote; jitter.

Efficiency is the time on one thread, over the simulated time multiplied by the number of threads.
"""

import argparse
import contextlib
import copy
import gc
import heapq
import math
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tokenizers
from common import verdict

from sametoken import SamplingParams
from sametoken.backends.cpu import thread_pool
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.kernels import dispatch
from sametoken.backends.cpu.memory import address_of, allocate
from sametoken.backends.cpu.program import Program
from sametoken.backends.cpu.simd.compiler import Kernel
from sametoken.backends.floats import BFLOAT16
from sametoken.config import EngineConfig
from sametoken.engine.core import EngineCore
from sametoken.engine.request import EngineRequest
from sametoken.loader.config import Config
from sametoken.loader.tensors import in_memory
from sametoken.models.families import build_model
from sametoken.models.loaded_model import LoadedModel
from sametoken.runtime.loaded_models import LoadedModels

VOCAB_SIZE = 128256
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,  # it saves memory, and changes no task
}
BITS = {"bfloat16": None, "int8": 8, "int4": 4}
PARAMS = SamplingParams(temperature=0.6, top_p=0.9)
LINE_SECONDS = 100e-9
NUM_SETTLING_STEPS = 12  # after which the engine repeats itself every:
NUM_STEPS = 6
NUM_REPEATS = 3  # for the median of a task
BAR = 0.75


class TimedStep(NamedTuple):
    kernel: str
    task_seconds: list[float]


def random_llama(bits: int | None) -> LoadedModel:
    draw = np.random.default_rng(0)

    def tensor(shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return np.ones(shape, BFLOAT16)
        values = (draw.standard_normal(sum(shape) - 1) * 0.04).astype(BFLOAT16)
        return np.lib.stride_tricks.sliding_window_view(values, shape[1])

    def unloaded(num_layers: int) -> LoadedModel:
        model = build_model(Config({**LLAMA, "num_hidden_layers": num_layers}, "Llama"))
        parts = [part for weight in model.weights() if weight != model.lm_head.weight for part in weight.parts]
        return LoadedModel("Llama", model, {name: in_memory(name, tensor(shape)) for name, shape in parts}, bits)

    one_layer, whole = unloaded(1), unloaded(32)
    with contextlib.closing(CpuBackend(None)) as backend:
        one_layer.load(backend)
    by_name = {weight.name: loaded for weight, loaded in one_layer.weights.items()}
    whole.weights = {each: by_name[re.sub(r"layers\.\d+", "layers.0", each.name)] for each in whole.model.weights()}
    return whole


def decoding_core(llama: LoadedModel, num_threads: int, num_sequences: int, context: int) -> EngineCore:
    """Its helpers never come, and its context is not computed: no kernel's time depends on what the cache holds."""
    config = EngineConfig(model="Llama", threads=num_threads, cache_tokens=num_sequences * (context + 128))
    core = LoadedModels(llama, ["lookup"], config).build_core()
    core.runner.backend._pool._help = lambda *_: None
    for pages in core.runner._pages.storage:
        pages._data.fill(0)  # or all of it would be the system's one page of zeros
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id_): id_ for id_ in range(VOCAB_SIZE)}, "0"))
    prompts = np.random.default_rng(0).integers(VOCAB_SIZE, size=(num_sequences, context)).tolist()
    request = EngineRequest(token_ids=[], positions=None, params=PARAMS, max_new_tokens=1000, decode=words.decode)
    core.add_requests([replace(request, token_ids=prompt) for prompt in prompts])
    run, forward = core.runner.backend._pool.run, core.runner._forward
    with mock.patch.object(thread_pool.ThreadPool, "run", lambda _, each: each is forward._program or run(each)):
        while min(len(state.tokens) for state in core._states.values()) <= NUM_SETTLING_STEPS:
            core.step()
    core.step()  # the first real pass makes its buffers resident
    return core


def python_seconds(core: EngineCore) -> float:
    """Of one step. The kernels really run, so that the Python finds the CPU's caches as they leave them."""
    pool, native_seconds = core.runner.backend._pool, []
    lead = pool._lead

    def timed_lead(*arguments: int) -> None:
        start = time.thread_time()
        lead(*arguments)
        native_seconds.append(time.thread_time() - start)

    with mock.patch.object(pool, "_lead", timed_lead):
        start = time.thread_time()
        core.step()
        return time.thread_time() - start - sum(native_seconds)


def task_timer(program: Program) -> Callable[[], list[tuple[int, list[float]]]]:
    """A function that runs the program task by task, and gives each step's entry and the times of its tasks."""
    scratch, clock = allocate(program.scratch_floats, np.float32), time.thread_time
    scratch.fill(0)

    def call(function: Callable[..., None], *arguments: int) -> float:
        start = clock()
        function(*arguments)
        return clock() - start

    idle_board = np.zeros(dispatch.QUEUES, np.int64)
    nothing = (thread_pool._Entry(dispatch.lead.address()), 0, 0, 0, address_of(idle_board), 0)
    overhead = float(np.median([call(*nothing) for _ in range(1000)]))

    def run() -> list[tuple[int, list[float]]]:
        steps = []
        for step, words in zip(program._steps, program.table, strict=True):
            count, function = step.count.value, thread_pool._Entry(step.entry)
            memory, num_blocks = (address_of(scratch), address_of(words[dispatch.ARGUMENTS :])), -(-count // step.grain)
            blocks = [(block * count // num_blocks, (block + 1) * count // num_blocks) for block in range(num_blocks)]
            tasks = [(*block, part, *memory) for part in range(step.num_parts) for block in blocks]
            steps.append((step.entry, [max(call(function, *task) - overhead, 0) for task in tasks]))
        return steps

    return run


def time_programs(*programs: Program) -> list[list[TimedStep]]:
    """They take turns, so that a change in the machine's speed affects them alike."""
    kernels = [each for each in gc.get_objects() if type(each) is Kernel]
    names = {address: name for kernel in kernels for name, address in kernel._addresses.items()}
    timers = [task_timer(program) for program in programs]
    rounds = [[timer() for timer in timers] for _ in range(NUM_REPEATS)]
    return [
        [
            TimedStep(names[repeats[0][0]], np.median([seconds for _, seconds in repeats], axis=0).tolist())
            for repeats in zip(*runs, strict=True)
            if repeats[0][1]
        ]
        for runs in zip(*rounds, strict=True)
    ]


def time_undrafted_step(core: EngineCore) -> tuple[list[TimedStep], list[TimedStep]]:
    """The steps of its pass and its sampling, and those that a backend with one thread has for the same work."""
    runner, alone = core.runner, copy.copy(core.runner)
    alone.backend = CpuBackend(1)
    alone.compile()
    with (
        mock.patch.object(core, "_draft"),
        mock.patch.object(runner, "run", wraps=runner.run) as run,
        mock.patch.object(runner, "sample", wraps=runner.sample) as sample,
    ):
        core.step()
    (metadata,) = [call.args[1] for call in sample.call_args_list if call.args[1]]
    alone._forward(*run.call_args.args).sample(metadata)
    passes = (runner._forward, alone._forward)
    timed = time_programs(*(program for each in passes for program in (each._program, each._sampler._program)))
    return timed[0] + timed[1], timed[2] + timed[3]


def simulate(task_seconds: list[float], num_threads: int) -> float:
    """The time from a step's announcement until the leader sees that it has ended."""
    num_tasks = len(task_seconds)
    if (num_queues := min(num_threads, num_tasks)) == 1:
        return sum(task_seconds)
    bounds = [owner * num_tasks // num_queues for owner in range(num_queues + 1)]
    queues = [deque(task_seconds[bounds[owner] : bounds[owner + 1]]) for owner in range(num_queues)]
    reports = []

    def work(thread: int) -> Iterator[float]:
        """Yields the time before each access to a queue, so that threads make them in order."""
        now, distance, stride = 2 * LINE_SECONDS if thread else LINE_SECONDS, 0, 1
        while distance < num_queues:
            yield (now := now + LINE_SECONDS)
            if queue := queues[(thread + distance) % num_queues]:
                while queue:
                    yield (now := now + LINE_SECONDS + queue.popleft())
                reports.append(now)
                stride = 1
            distance, stride = distance + stride, 2 * stride if thread else 1

    deque(heapq.merge(*map(work, range(num_queues))), maxlen=0)
    end = 0.0
    for report in sorted(reports):  # they add to one counter, in turn
        end = max(end, report) + LINE_SECONDS
    return end + LINE_SECONDS


def report(title: str, python: float, steps: list[TimedStep], alone: list[TimedStep], num_threads: int) -> None:
    groups = defaultdict(list)
    for step in steps:
        groups[step.kernel, len(step.task_seconds)].append(step.task_seconds)
    rows = [("Python", "", "", python, python / num_threads)]  # with the time taken, and with an even share of the work
    for (kernel, num_tasks), group in groups.items():
        taken = sum(simulate(each, num_threads) for each in group)
        rows.append((kernel, len(group), num_tasks, taken, sum(map(sum, group)) / num_threads))
    extra = max(sum(sum(step.task_seconds) for step in steps) - sum(sum(step.task_seconds) for step in alone), 0)
    rows.append(("work that one thread would not do", "", "", 0, -extra / num_threads))
    total, ideal = (math.fsum(row[column] for row in rows) for column in (3, 4))
    print(
        f"\n{title}: {ideal * num_threads * 1e3:.0f} ms on one thread, {total * 1e3:.2f} ms simulated on {num_threads},"
        f" efficiency {ideal / total:.1%}",
        verdict(f"{BAR:.0%}", ideal / total >= BAR),
    )
    print(f"  {'':36}{'steps':>6}{'tasks':>7}{'ms':>8}{'lost':>7}")
    for name, num_steps, num_tasks, taken, share in sorted(rows, key=lambda row: row[4] - row[3]):
        if (lost := (taken - share) / total) >= 0.0005:
            print(f"  {name:36}{num_steps:>6}{num_tasks:>7}{taken * 1e3:8.3f}{lost:7.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=32)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--weights", choices=BITS, nargs="+", default=list(BITS))
    parser.add_argument("--context", type=int, default=1024)
    options = parser.parse_args()
    for weights in options.weights:
        llama = random_llama(BITS[weights])
        for num_sequences in options.sequences:
            core = decoding_core(llama, options.threads, num_sequences, options.context)
            python = float(np.mean([python_seconds(core) for _ in range(NUM_STEPS)]))
            title = f"{weights}, {num_sequences} x {options.context} tokens"
            report(title, python, *time_undrafted_step(core), options.threads)
            del core
            gc.collect()  # frees its cache


if __name__ == "__main__":
    main()
