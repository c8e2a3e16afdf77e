"""sametoken against itself: the controller beside its best fixed choice, and lookup on editing prompts.

    python benchmarks/speculation.py controller --prompts chat.jsonl --results controller.json
    python benchmarks/speculation.py editing --results editing.json

Every repeat starts with new engines. They take turns of a fifth of a second, the one furthest behind first, so that
all meet the same drift in the machine's speed. The same command resumes.
"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import LARGE, MEDIUM, SMALL, kept, source_digest, verdict

from sametoken import LLM, SamplingParams
from sametoken.backends.devices import create_backend
from sametoken.engine.output_processor import join_outputs, to_completion
from sametoken.engine.request import EngineRequest, RequestOutput
from sametoken.entrypoints.measuring.workloads import load_conversations

NUM_TOKENS = 128
TURN_SECONDS = 0.2
FIXED = (("lookup", 1), ("lookup", 3), ("model", 2), ("both", 1), ("both", 2), ("both", 3), ("both", 4))


class Run:
    """An engine that is stepped by hand through one batch after another."""

    def __init__(self, llm: LLM, options: Any, conversations: list[Any], concurrency: int, params: Any) -> None:
        self._core, self._concurrency = llm._engine.models.varied(**options).build_core(), concurrency
        self.close = self._core.runner.backend.close
        self._unsent = llm._engine.chat_requests(conversations, params)
        self.outputs: dict[EngineRequest, list[RequestOutput]] = {request: [] for request in self._unsent}
        self.seconds = self.decode_seconds = 0.0

    def progress(self) -> float:
        if not self._core.has_work and not self._unsent:
            return np.inf
        return sum(parts[-1].num_generated for parts in self.outputs.values() if parts)

    def take_turn(self) -> None:
        time.sleep(0.005)  # until the last engine's threads have stopped spinning
        core, end = self._core, self.seconds + TURN_SECONDS
        while self.seconds < end and (core.has_work or self._unsent):
            start, is_decoding = time.perf_counter(), core.has_work
            if not core.has_work:
                core.add_requests(self._unsent[: self._concurrency], stream=True)
                del self._unsent[: self._concurrency]
            for output in core.step():
                self.outputs[output.request].append(output)
            self.seconds += (seconds := time.perf_counter() - start)
            self.decode_seconds += seconds * is_decoding


def take_turns(llm: LLM, settings: dict[str, Any], *work: Any) -> dict[str, tuple[float, float]]:
    """Each setting's seconds, in all and without each batch's first step. Their outputs must be the same."""
    with contextlib.ExitStack() as stack:
        runs = {name: stack.enter_context(contextlib.closing(Run(llm, each, *work))) for name, each in settings.items()}
        while (last := min(runs.values(), key=Run.progress)).progress() < np.inf:
            last.take_turn()
    outputs = [[to_completion(join_outputs(parts)) for parts in run.outputs.values()] for run in runs.values()]
    if any(each != outputs[0] for each in outputs):
        raise RuntimeError("the outputs differ")
    return {name: (run.seconds, run.decode_seconds) for name, run in runs.items()}


def useless_draft() -> Any:
    """Every logit is zero."""
    with LLM(SMALL, draft=None, quantize="int4") as llm:
        draft = llm._engine.models.target
    (final_gain,) = draft.model.norm.weights()
    create_backend().load_vector(np.zeros(final_gain.shape), draft.weights[final_gain])
    return draft


def controller(arguments: argparse.Namespace) -> None:
    llm = LLM(MEDIUM, draft=SMALL)
    drafts = {
        "lookup": ["lookup"],
        "model": llm._engine.models.all[1:],
        "both": ["lookup", *llm._engine.models.all[1:]],
    }
    fixed = {"no draft": {"drafts": ()}} | {f"{k} {n}": {"drafts": drafts[k], "draft_tokens": n} for k, n in FIXED}
    settings = fixed | {"controller": {}, "useless": {"drafts": [useless_draft()]}}
    prompts = load_conversations(arguments.prompts) * 4

    def rates(names: list[str], concurrency: int, count: int, num_tokens: int, num_repeats: int) -> dict[str, float]:
        work = (prompts[:count], concurrency, SamplingParams(max_tokens=num_tokens, min_tokens=num_tokens))
        chosen, key = {name: settings[name] for name in names}, (source_digest(), names, work)
        repeats = [
            kept(arguments.results, (key, n), lambda: take_turns(llm, chosen, *work)) for n in range(num_repeats)
        ]
        result = {name: count * num_tokens / statistics.median(each[name][0] for each in repeats) for name in names}
        print("   ", ", ".join(f"{name} {rate:.1f}" for name, rate in result.items()), flush=True)
        return result

    for concurrency in arguments.concurrency:
        print(f"{concurrency} at a time: a short trial of the fixed choices, then the medians")
        count = max(4, concurrency)
        trial = rates(list(fixed), concurrency, count, min(64, 768 // count), 1)
        pairs = {"controller": max(trial, key=trial.__getitem__)}
        pairs |= {"useless": "no draft"} if concurrency in arguments.useless_at else {}
        names = list(dict.fromkeys([*pairs, *pairs.values()]))
        final = rates(names, concurrency, max(8, concurrency), NUM_TOKENS, arguments.repeats)
        for name, rival in pairs.items():
            ratio = final[name] / final[rival]
            print(f"    {name} against {rival}: {ratio:.2f}x  {verdict('0.95x', ratio >= 0.95)}", flush=True)


def editing(arguments: argparse.Namespace) -> None:
    llm, settings = LLM(LARGE, draft="lookup"), {"lookup": {}, "no draft": {"drafts": ()}}
    work = (load_conversations("editing"), 1, SamplingParams(max_tokens=NUM_TOKENS))
    repeats = [
        kept(arguments.results, (source_digest(), work, number), lambda: take_turns(llm, settings, *work))
        for number in range(arguments.repeats)
    ]
    ratio = statistics.median(each["no draft"][1] / each["lookup"][1] for each in repeats)
    print(f"lookup on editing, decoding only: {ratio:.2f}x  {verdict('2.5x', ratio >= 2.5)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("controller", "editing"))
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--prompts", default="chat", help="a built-in set or a file")
    parser.add_argument("--concurrency", type=int, nargs="+", default=(1, 2, 4, 8, 32))
    parser.add_argument("--useless-at", type=int, nargs="*", default=(1, 8), help="where to add a useless draft")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    (controller if arguments.part == "controller" else editing)(arguments)


if __name__ == "__main__":
    main()
