"""Turns a padded batch into requests."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
import transformers

from ..engine.encoder_input import EncoderInput
from ..engine.input_processor import InputProcessor
from ..engine.request import EngineRequest
from ..errors import ArgumentError
from ..inputs import SamplingParams
from ..utils import checks
from .beams import RowBeamRules
from .call import Call, unpadded
from .processors import Processors, RowLogitsProcessor

RowKeeper: TypeAlias = RowLogitsProcessor | RowBeamRules
"""It runs one row's processors, and keeps its scores and logits."""


def _source_texts(call: Call, inputs: InputProcessor) -> list[EncoderInput | None]:
    if not call.context.source:
        return [None] * len(call.input_ids)
    texts: list[EncoderInput | None] = []
    for index, prompt in enumerate(unpadded(*call.context.source)):
        with checks.naming(f"row {index}"):
            texts.append(inputs.source_text(prompt))
    return texts


def make_requests(
    call: Call, windows: Sequence[EncoderInput], inputs: InputProcessor, *, in_lockstep: bool
) -> tuple[list[EngineRequest], list[RowKeeper]]:
    """In lockstep, the keepers only say which processors each row has."""
    config, context = call.config, call.context
    encoder_inputs = windows or _source_texts(call, inputs)
    prompts = unpadded(context.ids, context.mask, context.positions if context.has_own_positions else None)
    seed = int(torch.randint(2**62, ())) if call.options.seed is None and config.do_sample else call.options.seed
    keeps = (call.keeps_scores, call.keeps_logits)
    processors = Processors(call, in_lockstep=in_lockstep)
    eos_token_ids, others = _split_criteria(call, inputs.vocab_size)
    requests, keepers, num_seen = list[EngineRequest](), list[RowKeeper](), Counter[tuple[Any, ...]]()
    for index, (prompt, encoder_input) in enumerate(zip(prompts, encoder_inputs, strict=True)):
        token_ids = call.input_ids[index][context.mask[index].bool()][None]
        with checks.naming(f"row {index}"):
            params = SamplingParams(max_tokens=call.max_new_tokens, seed=seed, stop_token_ids=eos_token_ids)
            if call.num_beams > 1:
                steps = processors.steps_for(index, token_ids)
                keepers.append(rules := RowBeamRules(token_ids, call.num_beams, steps, others, eos_token_ids, *keeps))
                params = replace(params, **_beam_settings(config))
                request = inputs.token_request(prompt, params, encoder_input=encoder_input, beam_rules=rules)
                requests += [replace(request, sample_index=rank) for rank in range(1 if in_lockstep else params.n)]
                continue
            split = processors.for_row(index, token_ids, reports_scores=call.keeps_scores or in_lockstep)
            keepers.append(processor := RowLogitsProcessor(token_ids, split, others, *keeps))
            key = (encoder_input, *prompt.token_ids)  # duplicate prompts in one batch get different samples
            min_tokens = min(split.min_tokens, call.max_new_tokens, inputs.room_after(prompt))
            request = inputs.token_request(
                prompt,
                replace(params, min_tokens=min_tokens, **split.sampling),
                sample_index=num_seen[key],
                encoder_input=encoder_input,
                logits_processor=processor if processor.is_needed and not in_lockstep else None,
            )
        num_seen[key] += 1
        requests.append(request)
    return requests, keepers


def _split_criteria(call: Call, vocab_size: int) -> tuple[list[int], list[Any]]:
    """The end tokens, and the criteria that the engine does not apply itself."""
    endings = [each for each in call.criteria if type(each) is transformers.EosTokenCriteria]
    tokens = [token for each in endings for token in each.eos_token_id.flatten().tolist() if 0 <= token < vocab_size]
    others = [
        each for each in call.criteria if type(each) is not transformers.MaxLengthCriteria and each not in endings
    ]
    if others and call.num_beams == 1 and len(call.input_ids) > 1 and call.pad_id is None:
        raise ArgumentError("rows that stop at different steps must be padded: pass pad_token_id")
    return tokens, others


def _beam_settings(config: Any) -> dict[str, Any]:
    names = {"num_beams": "num_beams", "n": "num_return_sequences"}
    names |= {name: name for name in ("length_penalty", "early_stopping")}
    return {ours: value for ours, theirs in names.items() if (value := getattr(config, theirs)) is not None}
