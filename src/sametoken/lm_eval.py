"""A backend for lm-evaluation-harness. It needs the `eval` extra.

Importing this module registers it as "sametoken". `python -m sametoken.lm_eval` is lm-eval's command with that done.
"""

import collections
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from .utils.extras import require_extra

require_extra("sametoken.lm_eval", "eval", "lm_eval")

import lm_eval.models  # noqa: E402, F401 (lm-eval registers its own models only while it has none)
from lm_eval.api.model import TemplateLM, hash_args  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from tqdm import tqdm  # type: ignore[import-untyped]  # noqa: E402

from .backends.devices import has_gpu  # noqa: E402
from .config import EngineConfig  # noqa: E402
from .engine.client import Collector  # noqa: E402
from .engine.output_processor import to_score  # noqa: E402
from .engine.request import EngineRequest  # noqa: E402
from .engine.request_output import RequestOutput  # noqa: E402
from .entrypoints.llm import LLM  # noqa: E402
from .entrypoints.protocols.field_rules import UNUSED, Neutral, Rules, Synonym, apply_rules, unused  # noqa: E402
from .entrypoints.protocols.other_servers import SAMPLER_RULES  # noqa: E402
from .errors import ArgumentError, SametokenError  # noqa: E402
from .inputs import SamplingParams  # noqa: E402

__all__ = ["SametokenLM"]

_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} - {"n", "max_tokens", "stop"}
_GENERATION_RULES: Rules = {
    **SAMPLER_RULES,
    "seed": Synonym("seed"),  # no seed is random here
    "top_k": Synonym("top_k", lambda count: 0 if count == -1 else count),
    **unused("use_cache", "pad_token_id", "spaces_between_special_tokens"),
}
_ENGINE_OPTIONS = {field.name for field in fields(EngineConfig)} - {"model"}
_FLOAT32 = Neutral(
    *("auto", "float32", "float", "torch.float32"),
    advice="The weights keep their stored values and the arithmetic is float32. Leave it out, or set it to auto",
)
_OPTION_RULES: Rules = {
    "enable_prefix_caching": Synonym("prefix_cache"),
    "kv_cache_dtype": Synonym("kv_dtype"),
    **dict.fromkeys(
        ("dtype", "torch_dtype", "softmax_dtype", "mixed_precision_dtype"),
        lambda dtype, others: _FLOAT32(str(dtype), others),
    ),
    **dict.fromkeys(
        ("quantization", "quantization_config", "load_in_8bit", "load_in_4bit", "autogptq", "gptqmodel"),
        Neutral(False, advice="Use quantize=int8 or quantize=int4, or a GGUF file"),
    ),
    "delta": Neutral("", advice="Merge it into the model first"),
    **dict.fromkeys(("subfolder", "gguf_file"), Neutral("", advice="Name the folder or the file in pretrained")),
    "use_fast_tokenizer": Neutral(True),
    "truncation_side": Neutral("left"),
    "trust_remote_code": UNUSED,  # a model that needs its own code is refused as it loads
    "truncation": UNUSED,  # a prompt that does not fit loses its start in any case
    # How those backends would compute the same results
    **unused("logits_cache", "attn_implementation", "low_cpu_mem_usage", "use_safetensors", "use_cache", "device_map"),
    **unused("parallelize", "tp_plan", "max_memory_per_gpu", "max_cpu_memory", "offload_folder", "load_format"),
    **unused("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
    **unused("gpu_memory_utilization", "swap_space", "cpu_offload_gb", "block_size", "enable_chunked_prefill"),
    **unused("enforce_eager", "max_seq_len_to_capture", "compilation_config", "disable_custom_all_reduce"),
    **unused("distributed_executor_backend", "disable_log_stats", "max_logprobs", "max_lora_rank"),
}
_ADAPTER_OPTIONS = ("peft", "lora_local_path")
_TRUNCATED_KEY = "sametoken.truncated_prompts"

_log = logging.getLogger("sametoken")


@register_model("sametoken")
class SametokenLM(TemplateLM):  # type: ignore[misc]
    """Each sample's result depends on that sample alone.

    Args:
        pretrained: The model, or an `LLM` that is loaded already.
        batch_size: Above 1, the most sequences in a batch. lm-eval's default of 1 leaves that to the engine.
        max_batch_size: The same, where `batch_size` is "auto".
        device: lm-eval's default is "cuda:0", which means the CPU where there is no GPU.
        max_length: By default, the model's context. Longer prompts lose their start, and the results list them.
        max_gen_toks: For tasks that give no limit.
        add_bos_token: False leaves out the special tokens that the tokenizer adds to a prompt.
        seed: For tasks that sample.
        enable_thinking: For the chat template.
        chat_template_args: Its other variables.
        think_end_token: A token's text or id. What a generated text has up to the last of these is dropped.
        prefix_token_id: What an empty context is replaced with. By default the BOS, or else the EOS.
        backend: "causal" or "seq2seq" must be the model's kind.
        **options: Those of `LLM`. One of the `hf` or `vllm` backend is accepted if it cannot change a result.
    """

    def __init__(
        self,
        pretrained: str | LLM,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = True,
        seed: int = 1234,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        prefix_token_id: int | None = None,
        backend: str = "default",
        **options: Any,
    ) -> None:
        super().__init__()
        pretrained, options = _with_adapter(pretrained, options)
        options = _engine_options(pretrained, options)
        if (most := int(batch_size or 1) if str(batch_size).isdigit() else max_batch_size or 1) > 1:
            options.setdefault("max_num_seqs", most)
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, device=_usable(device), **options)
        self._engine = engine = self.llm._engine  # noqa: SLF001
        self._text, context = engine.text, engine.inputs.context_length
        self.backend = "seq2seq" if engine.inputs.reads_source else "causal"
        if backend not in ("default", self.backend):
            raise ArgumentError(f"backend is {backend!r}, but the model is {self.backend!r}")
        if isinstance(think_end_token, int):
            engine.inputs.check_ids([think_end_token], "think_end_token")
            think_end_token = self._text.tokenizer.decode([think_end_token], skip_special_tokens=False)
        self.max_length, self.max_gen_toks = min(max_length or context, context), max_gen_toks
        self._max_scored = min(self.max_length + (self.backend == "causal"), context)  # the last token is no input
        self._seed, self._think_end, self._adds_bos = seed, think_end_token, add_bos_token is not False
        self._prefix_id, self._variables = prefix_token_id, dict(chat_template_args or {})
        self._variables |= {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._truncated: set[tuple[Any, Any, str]] = set()  # each request's task, document and digest

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval puts this in its results' `config`."""
        manifest = self.llm.manifest
        return {
            "fingerprint": manifest["fingerprint"],
            "manifest": manifest,
            "model_sha": manifest["commit"] or "",
            "truncated_prompts": self._truncated_by_task(),
        }

    @property
    def eot_token_id(self) -> int:
        if (token_id := self._named_id("eos_token")) is None:
            raise SametokenError("the model's tokenizer names no eos_token")
        return token_id

    @property
    def prefix_token_id(self) -> int:
        token_id = self._named_id("bos_token") if self._prefix_id is None else self._prefix_id
        return self.eot_token_id if token_id is None else token_id

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keys its cache of prompts by it."""
        return f"sametoken-{self._text.digest().hex()[:16]}-{hash_args('', sorted(self._variables.items()))[:16]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ArgumentError("choose a chat template with chat_template in --model_args")
        return self._text.templates.source(None, has_tools=False) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options: dict[str, Any] = {"continue_final_message": not add_generation_prompt, "tokenize": False}
        return str(self.llm.apply_chat_template(chat_history, chat_template_kwargs=self._variables, **options))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """A chat template may have written the BOS already."""
        has_bos = string.startswith(self._text.tokenizer.named_tokens.get("bos_token") or "\0")
        is_added = self._adds_bos and not has_bos if add_special_tokens is None else add_special_tokens
        return self.llm.tokenize(string, add_special_tokens=is_added)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        shown = tqdm(requests, desc="Tokenizing inputs", disable=disable_tqdm)
        pairs = [(request.args, *self._encode_pair(*request.args)) for request in shown]
        self._report_truncation(requests, [len(context) - self._room_before(ids) for _, context, ids in pairs])
        return self._loglikelihood_tokens(pairs, disable_tqdm)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

        windows, spans = list[Any](), list[range]()
        for request in requests:
            ids = self.tok_encode(request.args[0])
            own = list(get_rolling_token_windows(ids, self.prefix_token_id, self._max_scored - 1, context_len=1))
            spans.append(range(len(windows), len(windows) + len(own)))
            windows += map(make_disjoint_window, own)
        owners = [index for index, span in enumerate(spans) for _ in span]
        num_waiting, logprobs, totals = list(map(len, spans)), [0.0] * len(windows), [0.0] * len(requests)

        def finish(window: int, output: RequestOutput) -> None:
            index, logprobs[window] = owners[window], sum(to_score(output).logprobs)
            num_waiting[index] -= 1
            if not num_waiting[index]:
                for each in spans[index]:  # in the text's order, whichever ended first
                    totals[index] += logprobs[each]
                self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, totals[index])

        self._run(self._scoring_requests(windows), finish, "loglikelihood_rolling", disable_tqdm)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, all_params, stops, excesses, repeats = [], [], [], [], collections.Counter[int]()
        for request in requests:
            params, until, max_tokens = self._params(request.args[1])
            room = self.max_length - (max_tokens if self.backend == "causal" else 0)
            if room < 1:
                raise ArgumentError(f"max_gen_toks is {max_tokens}, which leaves no room in {self.max_length}")
            ids = self.tok_encode(request.args[0]) or [self.prefix_token_id]
            prompts.append(ids[-room:])
            excesses.append(len(ids) - room)
            stops.append(until)
            seed = (self._seed if params.seed is None else params.seed) + repeats[id(request)]
            all_params.append(replace(params, seed=seed))
            repeats[id(request)] += 1  # a task's `repeats` are one request several times
        self._report_truncation(requests, excesses)
        texts = [""] * len(requests)

        def finish(index: int, output: RequestOutput) -> None:
            text = output.text.rpartition(self._think_end)[2].lstrip() if self._think_end else output.text
            texts[index] = min((text.partition(stop)[0] for stop in stops[index]), key=len, default=text)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])

        self._run(self._engine.prompt_requests(prompts, all_params), finish, "generate_until", disable_tqdm)
        return texts

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As in lm-eval, spaces at the context's end go to the continuation, and the two are tokenised together.

        Where a token then spans the join, lm-eval leaves part of the continuation unscored. Here the join is tried
        after those spaces, and failing that the continuation is tokenised by itself, as in `LLM.score`.
        """
        if not context:
            ids = self.tok_encode(continuation, add_special_tokens=False)
            return [self.prefix_token_id], ids[1:] if ids[:1] == [self.prefix_token_id] else ids
        tokenizer, stripped = self._text.tokenizer, context.rstrip()
        start, rest = self.tok_encode(stripped), context[len(stripped) :] + continuation
        if self.backend != "causal":
            return start, tokenizer.encode(rest, add_special_tokens=False, is_output=True)
        whole = self.tok_encode(context + continuation)
        before = start if whole[: len(start)] == start else self.tok_encode(context)
        if whole[: len(before)] == before:
            return before or [self.prefix_token_id], whole[len(before) :]
        return start or [self.prefix_token_id], tokenizer.encode_continuation(rest)

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        """Each request is its key in the cache, the context's ids and the continuation's."""
        results = [(0.0, False)] * len(requests)

        def finish(index: int, output: RequestOutput) -> None:
            score = to_score(output)
            results[index] = sum(score.logprobs), score.is_greedy
            if (key := requests[index][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[index])

        self._run(self._scoring_requests([each[1:] for each in requests]), finish, "loglikelihood", disable_tqdm)
        return results

    def _scoring_requests(self, pairs: Sequence[Sequence[list[int]]]) -> list[EngineRequest]:
        contexts = [context[-self._room_before(continuation) :] for context, continuation in pairs]
        return self._engine.scoring_requests(contexts, [[continuation] for _, continuation in pairs], 0)

    def _room_before(self, continuation: list[int]) -> int:
        if (room := self._max_scored - (len(continuation) if self.backend == "causal" else 0)) < 1:
            raise ArgumentError(f"a continuation has {len(continuation)} tokens, and max_length is {self.max_length}")
        return room

    def _run(
        self, requests: list[EngineRequest], finish: Callable[[int, RequestOutput], None], kind: str, is_quiet: bool
    ) -> None:
        """`finish` gets each request's index and output as it ends, so a run that is stopped has cached its work."""
        indices = {request: index for index, request in enumerate(requests)}
        bar = tqdm(total=len(requests), desc=f"Running {kind} requests", disable=is_quiet)
        with bar, Collector(self._engine.client) as collector:
            collector.add(requests)
            for output in collector:
                if output.error:
                    raise SametokenError(output.error)
                finish(indices[output.request], output)
                bar.update()

    def _report_truncation(self, requests: Sequence[Any], excesses: Sequence[int]) -> None:
        """`excesses` says by how many tokens each prompt is too long.

        The record goes into lm-eval's cache too, since a later run never sees the requests that the cache answers.
        """
        cut = {
            (getattr(request, "task_name", None), getattr(request, "doc_id", None), hash_args("", request.args))
            for request, excess in zip(requests, excesses, strict=True)
            if excess > 0
        }
        if not cut:
            return
        _log.warning(
            "sametoken: %d of %d prompts do not fit in max_length=%d, and lose up to %d tokens from their start."
            " The results list them under config.truncated_prompts",
            sum(excess > 0 for excess in excesses),
            len(requests),
            self.max_length,
            max(excesses),
        )
        self._truncated |= cut
        if (cache := self.cache_hook.dbdict) is not None:
            cache[_TRUNCATED_KEY] = self._all_truncated()

    def _all_truncated(self) -> set[tuple[Any, Any, str]]:
        cache = self.cache_hook.dbdict
        return self._truncated | (set() if cache is None else set(cache.get(_TRUNCATED_KEY, ())))

    def _truncated_by_task(self) -> dict[str, Any]:
        doc_ids = collections.defaultdict(list)
        for task, doc_id, _ in self._all_truncated():
            doc_ids[task or ""].append(doc_id)
        return {
            task: {"requests": len(ids), "doc_ids": sorted(set(ids) - {None})} for task, ids in sorted(doc_ids.items())
        }

    def _params(self, given: dict[str, Any]) -> tuple[SamplingParams, list[str], int]:
        """With the strings at which the text ends, and its most tokens. What the task leaves unset is the model's."""
        from lm_eval.models.utils import normalize_gen_kwargs

        normalized = normalize_gen_kwargs(given, self.max_gen_toks)
        do_sample = normalized.pop("do_sample")
        settings = apply_rules(_GENERATION_RULES, normalized)
        until, max_tokens = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
        defaults = self._engine.inputs.defaults.settings
        if do_sample:
            settings.setdefault("temperature", defaults.get("temperature", 1.0))
        if unknown := sorted(settings.keys() - _SAMPLING_FIELDS):
            raise ArgumentError(f"the task's generation_kwargs has {', '.join(unknown)}, which is not supported")
        params = SamplingParams(max_tokens=max_tokens, **settings)
        num_beams = params.num_beams or (1 if params.temperature else defaults.get("num_beams", 1))
        if not self._think_end and num_beams == 1:  # as with the hf backend, `until` does not end a single beam
            params = replace(params, stop=[*until, *defaults.get("stop", ())])
        return params, until, max_tokens

    def _named_id(self, name: str) -> int | None:
        return self._text.tokenizer.id_of(self._text.tokenizer.named_tokens.get(name, ""))


def _with_adapter(pretrained: str | LLM, given: dict[str, Any]) -> tuple[str | LLM, dict[str, Any]]:
    """The other backends take the base as `pretrained`, with its `revision`, and the adapter beside it."""
    options = {name: value for name, value in given.items() if name not in _ADAPTER_OPTIONS}
    if not (name := next(filter(given.get, _ADAPTER_OPTIONS), None)):
        return pretrained, options
    if isinstance(pretrained, LLM) or any(given.get(each) for each in {"base_model", *_ADAPTER_OPTIONS} - {name}):
        raise ArgumentError(f"with {name}, pretrained is the base's name, and no other adapter or base may be given")
    options.setdefault("base_revision", options.pop("revision", None))
    return given[name], options | {"base_model": pretrained}


def _engine_options(pretrained: str | LLM, given: dict[str, Any]) -> dict[str, Any]:
    """From `--model_args`, which users carry over from lm-eval's other backends."""
    rules: Rules = {
        **_OPTION_RULES,
        "tokenizer": Neutral(pretrained, advice="The model's own tokenizer is used. Leave it out"),
        "tokenizer_revision": Neutral(given.get("revision") or "main", advice="Use revision"),
    }
    options = apply_rules(rules, given)
    if unknown := sorted(options.keys() - _ENGINE_OPTIONS):
        raise ArgumentError(f"model_args has {', '.join(unknown)}, which is not supported")
    return {name: value for name, value in given.items() if name in _ENGINE_OPTIONS} | options  # draft=None counts


def _usable(device: str | None) -> str:
    if device != "cuda:0":
        return device or "cpu"
    return device if has_gpu() else "cpu"


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except SametokenError as error:
        sys.exit(f"sametoken: {error}")
