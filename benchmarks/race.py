"""Races sametoken against llama-server, and transformers if asked, on the same tokens.

    python benchmarks/race.py --llama-bin DIR --gguf DIR --results race.jsonl

The GGUF folder holds files such as SmolLM2-135M-Instruct-Q8_0.gguf. A short trial picks llama-server's best settings
for each case. In each repeat every engine starts afresh, and they take turns, one batch of prompts each, because a
shared machine's speed drifts. Finished runs are kept in the results file, so the same command resumes.
"""

import argparse
import contextlib
import functools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from peer import LlamaServer, gguf_path

from sametoken import LLM, SamplingParams
from sametoken.measuring.workloads import load_conversations

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
NUM_PROMPTS, NUM_TOKENS, TRIAL_TOKENS = 8, 128, 32


class Case(NamedTuple):
    model: str
    concurrency: int
    bar: float
    quantize: str | None = None
    temperature: float = 0.0
    is_long: bool = False


CASES = {
    "1.7B x1": Case(LARGE, 1, 1.6),
    "1.7B x2": Case(LARGE, 2, 1.4),
    "1.7B x8": Case(LARGE, 8, 1.4),
    "1.7B sampled x1": Case(LARGE, 1, 1.4, temperature=0.8),
    "1.7B int8 x1": Case(LARGE, 1, 1.6, "int8"),
    "1.7B int8 x8": Case(LARGE, 8, 2.0, "int8"),
    "135M x1": Case(SMALL, 1, 1.4),
    "135M x8": Case(SMALL, 8, 1.4),
    "360M long x8": Case(MEDIUM, 8, 1.3, is_long=True),
}


class Ours:
    def __init__(self, llm: LLM, **options: Any) -> None:
        self._llm = llm._variant(**options)
        self.close = self._llm.close

    def generate(self, prompts: Sequence[list[int]], num_tokens: int, temperature: float) -> list[Any]:
        """As llama-server's `ignore_eos` does, `min_tokens` forbids the end tokens."""
        params = SamplingParams(max_tokens=num_tokens, min_tokens=num_tokens, temperature=temperature, seed=0)
        return [list(map(list, zip(c.token_ids, c.logprobs, strict=True))) for c in self._llm.generate(prompts, params)]


class Transformers:
    def __init__(self, model: str) -> None:
        import transformers

        self._model = transformers.AutoModelForCausalLM.from_pretrained(model)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")

    def generate(self, prompts: Sequence[list[int]], num_tokens: int, temperature: float) -> list[list[int]]:
        import torch

        torch.manual_seed(0)
        options: dict[str, Any] = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        inputs = self._tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt")
        output = self._model.generate(**inputs, max_new_tokens=num_tokens, min_new_tokens=num_tokens, **options)
        return output[:, -num_tokens:].tolist()

    def close(self) -> None:
        del self._model


@functools.lru_cache(maxsize=1)
def load(model: str, quantize: str | None) -> LLM:
    return LLM(model, draft=SMALL if model == LARGE else "auto", quantize=quantize)


class Race:
    def __init__(self, arguments: argparse.Namespace, name: str) -> None:
        self._arguments, self._name, self._case = arguments, name, CASES[name]
        source = arguments.long_prompts if self._case.is_long else arguments.prompts
        self._llm = load(self._case.model, self._case.quantize)
        self._prompts = [self._llm._encode_chat(each).token_ids for each in load_conversations(source)[:NUM_PROMPTS]]
        self._source = Path(source).name

    def run(self) -> str:
        case, arguments = self._case, self._arguments
        engines = ["sametoken", *self._best_peers(), *["transformers"] * arguments.transformers]
        repeats = [
            self._kept(f"repeat {n}", engines, case.concurrency, self._prompts, NUM_TOKENS)
            for n in range(arguments.repeats)
        ]
        rates = {name: statistics.median(each[name]["rate"] for each in repeats) for name in engines}
        peer = max((name for name in engines if name.startswith("llama")), key=rates.__getitem__)
        ratio = rates["sametoken"] / rates[peer]
        lines = [f"{self._name}: {ratio:.2f}x  [bar: {case.bar}x, {'met' if ratio >= case.bar else 'MISSED'}]"]
        for name in engines:
            lines.append(f"    {name}: {rates[name]:.1f} tokens/s{self._share_identical(name, repeats)}")
        return "\n".join(lines)

    def _share_identical(self, name: str, repeats: list[dict[str, Any]]) -> str:
        """Against the same engine, one prompt at a time with no draft. For sametoken, log-probabilities count too."""
        if name not in ("sametoken", *self._arguments.also_alone * [name]):
            return ""
        plain = "sametoken alone" if name == "sametoken" else " ".join(name.split()[:2])
        case = self._case
        alone = self._kept(
            "alone", [plain], 1, self._prompts, NUM_TOKENS, f"{case.model} {case.quantize} {case.temperature}"
        )
        same = [a == b for each in repeats for a, b in zip(each[name]["outputs"], alone[plain]["outputs"], strict=True)]
        return f", {sum(same)} of {len(same)} the same as alone"

    def _best_peers(self) -> list[str]:
        """First the better file type, then each way of drafting on it."""
        case = self._case
        prompts = self._prompts[: 2 if case.is_long else max(case.concurrency, 2)]

        def trial(names: list[str]) -> dict[str, float]:
            runs = self._kept("trial", names, min(case.concurrency, len(prompts)), prompts, TRIAL_TOKENS)
            return {name: run["rate"] for name, run in runs.items()}

        types = trial(["llama F16", "llama BF16"]) if not case.quantize else {"llama Q8_0": 0.0}
        plain = max(types, key=types.__getitem__)
        modes = [
            "ngram-simple",
            *(["draft-simple", "draft-simple,ngram-simple"] if case.model == LARGE else ["ngram-mod"]),
        ]
        rates = trial([plain, *(f"{plain} {mode}" for mode in modes)])
        return sorted(rates, key=rates.__getitem__, reverse=True)[: self._arguments.finalists]

    def _kept(
        self, kind: str, names: list[str], concurrency: int, prompts: list[list[int]], num_tokens: int, scope: str = ""
    ) -> dict[str, Any]:
        key, path = [scope or self._name, self._source, kind, names], self._arguments.results
        for line in path.read_text().splitlines() if path.exists() else ():
            if (record := json.loads(line))["key"] == key:
                return record["runs"]
        runs = self._take_turns(names, concurrency, prompts, num_tokens)
        with path.open("a") as file:
            file.write(json.dumps({"key": key, "runs": runs}) + "\n")
        return runs

    def _take_turns(
        self, names: list[str], concurrency: int, prompts: list[list[int]], num_tokens: int
    ) -> dict[str, Any]:
        seconds, outputs = dict.fromkeys(names, 0.0), {name: [] for name in names}
        with contextlib.ExitStack() as stack:
            engines = {
                name: stack.enter_context(contextlib.closing(self._starter(name, concurrency)())) for name in names
            }
            for engine in engines.values():
                engine.generate([[5]], 2, 0.0)
            for first in range(0, len(prompts), concurrency):
                for name, engine in engines.items():
                    start = time.perf_counter()
                    outputs[name] += engine.generate(
                        prompts[first : first + concurrency], num_tokens, self._case.temperature
                    )
                    seconds[name] += time.perf_counter() - start
        for name in names:
            if {len(output) for output in outputs[name]} != {num_tokens}:
                raise RuntimeError(f"{name} did not generate {num_tokens} tokens for each prompt")
        return {name: {"rate": len(prompts) * num_tokens / seconds[name], "outputs": outputs[name]} for name in names}

    def _starter(self, name: str, concurrency: int) -> Callable[[], Any]:
        if name == "sametoken":
            return lambda: Ours(self._llm)
        if name == "sametoken alone":
            return lambda: Ours(self._llm, drafts=(), prefix_cache=False)
        if name == "transformers":
            return lambda: Transformers(self._case.model)
        _, file_type, *mode = name.split()
        flags = ["--spec-type", *mode] if mode else []
        if "draft" in name:
            flags += ["--model-draft", str(gguf_path(self._arguments.gguf, SMALL, "Q8_0"))]
        gguf, context = gguf_path(self._arguments.gguf, self._case.model, file_type), max(map(len, self._prompts)) + 256
        return lambda: LlamaServer(self._arguments.llama_bin, gguf, concurrency, context, flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of a native llama-server")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--prompts", default="chat", help="a built-in set or a file")
    parser.add_argument("--long-prompts", default="long")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--finalists", type=int, default=2, help="how many of llama-server's settings get full runs")
    parser.add_argument("--transformers", action="store_true", help="race transformers too")
    parser.add_argument("--also-alone", action="store_true", help="compare the peers with their own runs alone too")
    arguments = parser.parse_args()
    for name in arguments.cases:
        print(Race(arguments, name).run(), flush=True)


if __name__ == "__main__":
    main()
