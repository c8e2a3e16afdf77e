"""Runs a call on the engine, or else on the fallback."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..engine.encoder_input import EncoderInput
from ..engine.request import EngineRequest
from ..engine.request_output import RequestOutput
from ..errors import ArgumentError, ModelError
from ..models.loaded_model import LoadedModel
from ..runtime.drafts import check_draft
from ..runtime.loaded_models import LoadedModels
from . import caches, fallback, lockstep, outputs, refusals
from .batch_model import BatchModel
from .call import Call, Options, unpadded
from .converted import ConvertedModel, Lease, convert, device_of, lease_engine, without_errors
from .edits import rough_state
from .requests import make_requests
from .steered import SteeredRows, SteeredSearches
from .torch_rows import TorchRows, evaluating

DEFAULT_NUM_ASSISTANT_TOKENS = 20
"""What transformers fills in when nobody has asked for a number."""

_READS_CACHE = (
    "runs the batch through your own model, as transformers does. That is slow, it does not draft, and a row's bits"
    " depend on the batch. fallback=False makes this an error"
)
_FOREIGN_CACHE = (
    "the engine cannot read a cache that sametoken.hf did not return, or that has been used since."
    " Without it, the engine's own prefix cache saves the same work"
)


class BatchSize(NamedTuple):
    num_rows: int
    longest: int | None  # in tokens, if it is known
    is_in_lockstep: bool = False  # the engine should then hold all the rows at once


def run(call: Call) -> Any:
    target, state = target_for(call.model, call.options)
    call = with_cache(call, state)
    if target is None or call.reads_cache:
        return run_on(None, call, state)
    context = call.context
    prompts = unpadded(context.ids, context.mask) + (unpadded(*context.source) if context.source else [])
    longest = max(len(prompt.token_ids) for prompt in prompts) + call.max_new_tokens
    size = BatchSize(len(call.input_ids) * call.num_beams, longest, call.has_callbacks)
    with lease_for(target, call.model, call.draft_model, call.config, call.options, size) as lease:
        return run_on(lease, call, state)


def with_cache(call: Call, state: caches.ModelState) -> Call:
    """The call as its cache changes it."""
    if followed := caches.followed(call, state):
        return followed
    refusals.check_foreign_cache(call.config)
    fallback.permit(call.model, call.options, ArgumentError(_FOREIGN_CACHE), _READS_CACHE)
    return replace(call, reads_cache=True)


def target_for(model: Any, options: Options) -> tuple[ConvertedModel | None, caches.ModelState]:
    """The engine's copy of the model, or None if it goes through the fallback."""
    try:
        target = converted_for(model, options)
    except ModelError as error:
        fallback.permit(model, options, error)
        target = None
    return target, caches.ModelState(_state_of(model, target), functools.partial(_read_state, options))


def _state_of(model: Any, target: ConvertedModel | None) -> Any:
    return (target.model, target.checksums) if target else rough_state(model)


def _read_state(options: Options, model: Any) -> Any:
    try:
        return _state_of(model, converted_for(model, options))
    except ModelError:
        return _state_of(model, None)


def converted_for(model: Any, options: Options) -> ConvertedModel:
    return convert(model, device_of(model), options.quantize)


@contextlib.contextmanager
def lease_for(
    converted: ConvertedModel,
    model: Any,
    draft_model: Any,
    config: Any,
    options: Options,
    size: BatchSize,
) -> Iterator[Lease]:
    sources = [converted]
    try:
        if draft_model is not None:
            with evaluating(draft_model):
                sources.append(converted if draft_model is model else convert(draft_model, device_of(model)))
    except ModelError as error:
        if not options.fallback:
            raise
        fallback.warn_once(draft_model, "leaves out assistant_model, which changes only the speed", error)
    target, *drafts = (source.loaded for source in sources if source.loaded)
    _check_drafts(target, drafts)
    engine_config = replace(converted.config, draft_tokens=_draft_tokens(config, bool(drafts)), threads=options.threads)
    if size.is_in_lockstep and size.num_rows > engine_config.max_num_seqs:
        num_tokens = max(engine_config.max_num_batched_tokens, size.num_rows)
        engine_config = replace(engine_config, max_num_seqs=size.num_rows, max_num_batched_tokens=num_tokens)
    models = LoadedModels(target, [*drafts, "lookup"], engine_config)
    num_sequences = min(size.num_rows, max(engine_config.max_num_seqs, config.num_beams or 1))
    with lease_engine(models, sources, num_sequences * models.pages_per_context(size.longest)) as lease:
        yield lease


def run_on(lease: Lease | None, call: Call, state: caches.ModelState, windows: Sequence[EncoderInput] = ()) -> Any:
    """With no lease, the caller's own model runs. `windows` has each row's audio, for Whisper."""
    lease = None if call.reads_cache else lease
    in_lockstep, config = lease is None or call.has_callbacks, call.config
    inputs = lease.inputs if lease else fallback.input_processor(call.model)
    requests, keepers = make_requests(call, windows, inputs, in_lockstep=in_lockstep)
    with outputs.streaming(call.streamer, call.input_ids):
        if lease and not in_lockstep:
            generated = outputs.assemble(call, _on_engine(lease, call, requests), keepers)
        else:
            loop = lockstep.search if call.num_beams > 1 else lockstep.sample
            with _batch_model(lease, call, requests) as model:
                generated = loop(call, requests, keepers, model)
    if generated.cut:
        warnings.warn(f"rows {generated.cut} stopped at the end of the model's context", stacklevel=4)
    cache = call.cache
    if not call.reads_cache and (cache is not None or (config.use_cache and config.return_dict_in_generate)):
        cache = caches.for_result(call.model, config, cache, call.context.before_last_of(generated.sequences), state)
    if not config.return_dict_in_generate:
        return generated.sequences
    return outputs.as_model_output(call, generated, cache)


@contextlib.contextmanager
def _batch_model(lease: Lease | None, call: Call, requests: list[EngineRequest]) -> Iterator[BatchModel]:
    if lease is None:
        with fallback.as_it_stands(call.model):
            if call.reads_cache:  # the padded batch continues the caller's cache, and changes it, as in transformers
                yield TorchRows(call.model, call.config, call.context, call.max_new_tokens, call.cache)
            else:
                yield fallback.RowsAlone(call, requests)
        return
    model: SteeredRows | SteeredSearches
    if call.num_beams > 1:
        model = SteeredSearches(lease.core, requests)
    else:
        model = SteeredRows(lease.core, requests, always_drafts=lease.has_fixed_drafts)
    yield model
    model.close()  # after an exception, the whole core is dropped


def _on_engine(lease: Lease, call: Call, requests: list[EngineRequest]) -> list[RequestOutput]:
    if call.streamer is None:
        return lease.run(requests)
    return without_errors(outputs.stream_columns(call, requests, lease.client.stream(requests)))


def _check_drafts(target: LoadedModel, drafts: list[LoadedModel]) -> None:
    model = target.model
    if model.encoder and not target.has_encoder:
        raise ModelError(f"{target.name} has no encoder, so it can only be an assistant_model")
    for draft in drafts:
        reason = None
        if model.encoder and draft.model.vocab_size != model.vocab_size:
            reason = f"its vocabulary has {draft.model.vocab_size} tokens, not {model.vocab_size}"
        elif model.encoder and not draft.has_encoder and draft.model.hidden_size != model.hidden_size:
            reason = "it has no encoder, and the model's is of another width"
        check_draft("assistant_model", draft.model, "the model", model, reason)


def _draft_tokens(config: Any, has_draft: bool) -> int | None:
    """None, which lets the engine adapt, unless the caller has asked for a number."""
    is_chosen = has_draft and config.num_assistant_tokens not in (None, DEFAULT_NUM_ASSISTANT_TOKENS)
    count: int | None = config.num_assistant_tokens if is_chosen else config.prompt_lookup_num_tokens
    return count
