"""Turns a padded batch into requests and runs them."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from ..engine.input_processor import InputProcessor
from ..engine.output_processor import join_outputs
from ..engine.prompts import TokenizedPrompt, unpad
from ..engine.request import EncoderInput, EngineRequest, RequestOutput
from ..entrypoints.engines.loaded_models import LoadedModels
from ..entrypoints.engines.loading import input_mismatch
from ..errors import ArgumentError, ModelError, SametokenError
from ..inputs import Prompt, SamplingParams
from ..models.loaded_model import LoadedModel
from ..utils import checks
from . import outputs
from .converted import Lease, convert, device_of, lease_engine
from .processors import Processors, RowLogitsProcessor

DEFAULT_NUM_ASSISTANT_TOKENS = 20
"""What transformers fills in when nobody has asked for a number."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """A call of `generate` once transformers has resolved it. Rows are already repeated for `num_return_sequences`."""

    model: Any
    draft_model: Any
    config: Any
    input_ids: Any
    attention_mask: Any
    position_ids: Any
    processors: list[Any]
    criteria: Any
    streamer: Any
    seed: int | None
    features: Any = None

    @property
    def max_new_tokens(self) -> int:
        return int((self.criteria.max_length or self.config.max_length) - self.input_ids.shape[1])

    @property
    def pad_id(self) -> int | None:
        """As in transformers, the first end token stands in for a missing pad token."""
        ids = next((ids for ids in (self.config.pad_token_id, self.config.eos_token_id) if ids is not None), None)
        return None if ids is None else int(torch.as_tensor(ids).flatten()[0])


def run(call: Call) -> Any:
    longest = max(len(prompt.token_ids) for prompt in _prompts(call)) + call.max_new_tokens
    with lease_for(call.model, call.draft_model, call.config, len(call.input_ids), longest) as lease:
        return run_on(lease, call, [None] * len(call.input_ids))


@contextlib.contextmanager
def lease_for(model: Any, draft_model: Any, config: Any, num_rows: int, longest: int | None) -> Iterator[Lease]:
    device = device_of(model)
    sources = [convert(model, device)]
    if draft_model is not None:
        sources.append(sources[0] if draft_model is model else convert(draft_model, device))
    target, *drafts = (source.loaded for source in sources if source.loaded)
    _check_drafts(target, drafts)
    engine_config = replace(sources[0].config, draft_tokens=_draft_tokens(config, draft_model is not None))
    models = LoadedModels(target, [*drafts, "lookup"], engine_config)
    num_pages = min(num_rows, engine_config.max_num_seqs) * models.pages_per_context(longest)
    with lease_engine(models, sources, num_pages) as lease:
        yield lease


def run_on(lease: Lease, call: Call, encoder_inputs: Sequence[EncoderInput | None]) -> Any:
    requests, processors = _requests(call, encoder_inputs, lease.inputs)
    pad_id = call.pad_id or 0  # without one there is no end token either, so only the context's end can leave a gap
    if call.streamer is None:
        results = lease.client.run(requests)
    else:
        parts: dict[EngineRequest, list[RequestOutput]] = {request: [] for request in requests}
        with outputs.streaming(call.streamer, call.input_ids, requests, pad_id) as send:
            for output in lease.client.stream(requests):
                parts[output.request].append(output)
                send(output)
        results = list(map(join_outputs, parts.values()))
    _report_endings(results, call.max_new_tokens)
    inputs = (call.input_ids, call.attention_mask, pad_id)
    return outputs.assemble(call.model, call.config, *inputs, results, processors, call.features)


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


def _prompts(call: Call) -> list[TokenizedPrompt]:
    rows = call.input_ids.tolist()
    masks = [None] * len(rows) if call.attention_mask is None else call.attention_mask.tolist()
    positions = [None] if call.position_ids is None else call.position_ids.tolist()
    prompts = []
    for index, row in enumerate(rows):
        with checks.naming(f"row {index}"):
            prompts.append(unpad(Prompt(row, masks[index], positions[index % len(positions)])))
    return prompts


def _requests(
    call: Call, encoder_inputs: Sequence[EncoderInput | None], inputs: InputProcessor
) -> tuple[list[EngineRequest], list[RowLogitsProcessor]]:
    config, prompts, requests, row_processors = call.config, _prompts(call), [], []
    seed = int(torch.randint(2**62, ())) if call.seed is None and config.do_sample else call.seed
    keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
    keeps_logits = bool(config.return_dict_in_generate and config.output_logits)
    processors = Processors(call.model, config, call.processors, call.input_ids, call.attention_mask)
    endings = [each for each in call.criteria if type(each) is transformers.EosTokenCriteria]
    eos_token_ids = [
        token for each in endings for token in each.eos_token_id.flatten().tolist() if 0 <= token < inputs.vocab_size
    ]
    others = [
        each for each in call.criteria if type(each) is not transformers.MaxLengthCriteria and each not in endings
    ]
    if others and len(prompts) > 1 and call.pad_id is None:
        raise ArgumentError("rows that stop at different steps must be padded: pass pad_token_id")
    num_seen: Counter[tuple[Any, ...]] = Counter()
    for index, prompt in enumerate(prompts):
        token_ids = call.input_ids.new_tensor([prompt.token_ids])
        steps = processors.for_row(index, token_ids, reports_scores=keeps_scores)
        row_processors.append(RowLogitsProcessor(token_ids, steps, others, keeps_scores, keeps_logits))
        key = (encoder_inputs[index], *prompt.token_ids)  # duplicate prompts in one batch get different samples
        with checks.naming(f"row {index}"):
            params = SamplingParams(
                max_tokens=call.max_new_tokens, seed=seed, stop_token_ids=eos_token_ids, **steps.sampling
            )
            min_tokens = min(steps.min_tokens, call.max_new_tokens, inputs.room_after(prompt))
            request = inputs.token_request(
                prompt,
                replace(params, min_tokens=min_tokens),
                sample_index=num_seen[key],
                encoder_input=encoder_inputs[index],
                logits_processor=row_processors[-1] if row_processors[-1].is_needed else None,
            )
        num_seen[key] += 1
        requests.append(request)
    return requests, row_processors


def raise_first_error(results: Sequence[RequestOutput]) -> None:
    """A tensor has no place for why a row ended."""
    for index, result in enumerate(results):
        if result.error:
            raise SametokenError(f"row {index}: {result.error}")


def _report_endings(results: Sequence[RequestOutput], max_new_tokens: int) -> None:
    raise_first_error(results)
    cut = [i for i, each in enumerate(results) if each.finish_reason == "length" and len(each.tokens) < max_new_tokens]
    if cut:
        warnings.warn(f"rows {cut} stopped at the end of the model's context", stacklevel=4)
