"""Runs a call on the engine, or else on the fallback."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..engine.input_processor import InputProcessor
from ..engine.output_processor import join_outputs
from ..engine.request import EncoderInput, EngineRequest, RequestOutput
from ..entrypoints.engines.loaded_models import LoadedModels
from ..entrypoints.engines.loading import input_mismatch
from ..errors import ModelError, SametokenError
from ..models.loaded_model import LoadedModel
from . import fallback, outputs
from .call import Call, Options, unpadded
from .converted import ConvertedModel, Lease, convert, device_of, lease_engine
from .requests import make_requests, source_texts

DEFAULT_NUM_ASSISTANT_TOKENS = 20
"""What transformers fills in when nobody has asked for a number."""

_FALLS_BACK = (
    "runs each row alone through your own model. That is slow, it does not draft, and its bits hold only on one"
    " machine and thread count. fallback=False makes this an error"
)


def run(call: Call) -> Any:
    try:
        target = converted_for(call.model, call.options)
    except ModelError as error:
        if not call.options.fallback:
            raise
        fallback.check_options(call.options, error)
        fallback.warn_once(call.model, _FALLS_BACK, error)
        runner = fallback.Fallback(call.model, call.config)
        return _run(runner.inputs, runner.run, call, source_texts(call, runner.inputs))
    prompts = unpadded(call.input_ids, call.attention_mask) + (unpadded(*call.source) if call.source else [])
    longest = max(len(prompt.token_ids) for prompt in prompts) + call.max_new_tokens
    num_rows = len(call.input_ids) * call.num_beams
    with lease_for(target, call.model, call.draft_model, call.config, call.options, num_rows, longest) as lease:
        return run_on(lease, call, source_texts(call, lease.inputs))


def converted_for(model: Any, options: Options) -> ConvertedModel:
    return convert(model, device_of(model), options.quantize)


@contextlib.contextmanager
def lease_for(
    converted: ConvertedModel,
    model: Any,
    draft_model: Any,
    config: Any,
    options: Options,
    num_rows: int,
    longest: int | None,
) -> Iterator[Lease]:
    sources = [converted]
    try:
        if draft_model is not None:
            sources.append(converted if draft_model is model else convert(draft_model, device_of(model)))
    except ModelError as error:
        if not options.fallback:
            raise
        fallback.warn_once(draft_model, "leaves out assistant_model, which changes only the speed", error)
    target, *drafts = (source.loaded for source in sources if source.loaded)
    _check_drafts(target, drafts)
    engine_config = replace(converted.config, draft_tokens=_draft_tokens(config, bool(drafts)), threads=options.threads)
    models = LoadedModels(target, [*drafts, "lookup"], engine_config)
    num_sequences = min(num_rows, max(engine_config.max_num_seqs, config.num_beams or 1))
    with lease_engine(models, sources, num_sequences * models.pages_per_context(longest)) as lease:
        yield lease


def run_on(lease: Lease, call: Call, encoder_inputs: Sequence[EncoderInput | None]) -> Any:
    return _run(lease.inputs, functools.partial(_on_engine, lease), call, encoder_inputs)


def _run(
    inputs: InputProcessor,
    runner: Callable[[list[EngineRequest], outputs.Send | None], list[RequestOutput]],
    call: Call,
    encoder_inputs: Sequence[EncoderInput | None],
) -> Any:
    requests, keepers = make_requests(call, encoder_inputs, inputs)
    if call.streamer is None:
        results = runner(requests, None)
    else:
        with outputs.streaming(call.streamer, call.input_ids, requests, call.pad_id or 0) as send:
            results = runner(requests, send)
    _report_endings(results, call.max_new_tokens)
    return outputs.assemble(call, results, keepers)


def _on_engine(lease: Lease, requests: list[EngineRequest], send: outputs.Send | None) -> list[RequestOutput]:
    if send is None:
        return lease.client.run(requests)
    parts: dict[EngineRequest, list[RequestOutput]] = {request: [] for request in requests}
    for output in lease.client.stream(requests):
        parts[output.request].append(output)
        send(output)
    return list(map(join_outputs, parts.values()))


def _check_drafts(target: LoadedModel, drafts: list[LoadedModel]) -> None:
    model = target.model
    if model.encoder and not target.has_encoder:
        raise ModelError(f"{target.name} has no encoder, so it can only be an assistant_model")
    for draft in drafts:
        reason = input_mismatch(draft.model, model)
        if model.encoder and not reason:
            if draft.model.vocab_size != model.vocab_size:
                reason = f"its vocabulary has {draft.model.vocab_size} tokens, not {model.vocab_size}"
            elif not draft.has_encoder and draft.model.hidden_size != model.hidden_size:
                reason = "it has no encoder, and the model's is of another width"
        if reason:
            raise ModelError(f"assistant_model cannot draft for the model, because {reason}")


def _draft_tokens(config: Any, has_draft: bool) -> int | None:
    """None, which lets the engine adapt, unless the caller has asked for a number."""
    is_chosen = has_draft and config.num_assistant_tokens not in (None, DEFAULT_NUM_ASSISTANT_TOKENS)
    count: int | None = config.num_assistant_tokens if is_chosen else config.prompt_lookup_num_tokens
    return count


def raise_first_error(results: Sequence[RequestOutput]) -> None:
    """A tensor has no place for why a row ended."""
    for index, result in enumerate(results):
        if result.error:
            raise SametokenError(f"row {index}: {result.error}")


def _report_endings(results: Sequence[RequestOutput], max_new_tokens: int) -> None:
    raise_first_error(results)
    cut = [i for i, each in enumerate(results) if each.finish_reason == "length" and len(each.tokens) < max_new_tokens]
    if cut:
        warnings.warn(f"rows {cut} stopped at the end of the model's context", stacklevel=5)
