"""Lets transformers resolve its own arguments, so that its defaults and precedence hold."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from ..errors import ArgumentError, SametokenError
from ..models.families import WRAPPERS
from . import refusals
from .call import Call, Context, Options, Source
from .quiet import quiet_generation
from .torch_rows import prepare_generation


def resolve(
    model: Any,
    inputs: Any,
    generation_config: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    tokenizer: Any,
    kwargs: dict[str, Any],
) -> dict[str, Any]:
    """What transformers would hand to its decoding loop."""
    with as_argument_errors(), quiet_generation(("right-padding",)):
        config = merged_config(model, generation_config, kwargs)
        refusals.check_config(config)
        criteria = transformers.StoppingCriteriaList(stopping_criteria or [])
        if config.stop_strings is not None:
            if tokenizer is None:
                raise ArgumentError("stop_strings needs the model's tokenizer: pass tokenizer=")
            criteria.append(transformers.StopStringCriteria(tokenizer, config.stop_strings))
        # transformers would act on these itself: it would allocate a cache, or refuse a batch.
        handled = ("stop_strings", "prompt_lookup_num_tokens", "cache_implementation")
        kwargs = kwargs | {name: None for name in handled if getattr(config, name) is not None}
        processors = transformers.LogitsProcessorList(logits_processor or [])
        prepared = prepare_generation(model, inputs, generation_config, processors, criteria, **kwargs)
    prepared["generation_config"].prompt_lookup_num_tokens = config.prompt_lookup_num_tokens
    return prepared | {"given_processors": processors, "cache": None}


def resolve_sourced(
    model: Any,
    input_ids: Any,
    generation_config: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    tokenizer: Any,
    kwargs: dict[str, Any],
) -> dict[str, Any]:
    """For a text encoder-decoder. What it returns is about the decoder, apart from `source`."""
    if input_ids is None:
        raise ArgumentError("an encoder-decoder needs input_ids")
    refusals.check_inputs(kwargs.get("decoder_input_ids"), kwargs, "decoder_")
    for name in ("position_ids", "decoder_position_ids"):
        if kwargs.get(name) is not None:
            raise ArgumentError(f"{name} is not supported for a text encoder-decoder")
    mask = kwargs.get("attention_mask")
    if kwargs.get("decoder_input_ids") is not None:
        with as_argument_errors():
            kwargs = kwargs | _with_start_tokens(merged_config(model, generation_config, kwargs), kwargs)
    # Given the encoder's outputs, transformers runs no encoder.
    kwargs = kwargs | {"encoder_outputs": BaseModelOutput(torch.zeros(*input_ids.shape, 1, device=input_ids.device))}
    prepared = resolve(model, input_ids, generation_config, logits_processor, stopping_criteria, tokenizer, kwargs)
    mask = torch.ones_like(input_ids) if mask is None else mask
    repeats = len(prepared["input_ids"]) // len(input_ids)
    for name in ("encoder_outputs", "position_ids", "decoder_position_ids"):
        prepared.pop(name, None)
    source = Source(input_ids.repeat_interleave(repeats, 0), mask.repeat_interleave(repeats, 0))
    decoder_mask = prepared.pop("decoder_attention_mask", None)
    return prepared | {"attention_mask": decoder_mask, "source": source}


def _with_start_tokens(config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Each row gets one if it lacks one. transformers would decide once for the batch, and count pads."""
    ids, mask = kwargs["decoder_input_ids"], kwargs.get("decoder_attention_mask")
    mask = torch.ones_like(ids) if mask is None else mask.to(ids.dtype)
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    starts = torch.as_tensor(start, device=ids.device).reshape(-1, 1).expand(len(ids), 1)
    lacks = (ids.gather(1, mask.argmax(1, keepdim=True)) != starts) | ~mask.bool().any(1, keepdim=True)
    if lacks.any():
        ids, mask = torch.cat([starts, ids], 1), torch.cat([lacks.to(mask.dtype), mask], 1)
    return {"decoder_input_ids": ids, "decoder_attention_mask": mask, "decoder_start_token_id": int(ids[0, 0])}


def merged_config(model: Any, generation_config: Any, kwargs: dict[str, Any]) -> Any:
    """The settings that the caller or the model asks for, in transformers' order of precedence. The rest are None."""
    config = transformers.GenerationConfig() if generation_config is None else copy.deepcopy(generation_config)
    config.update(**model.generation_config.to_dict(), defaults_only=True, allow_custom_entries=True)
    config.update(**kwargs)
    return config


def make_call(
    model: Any,
    draft_model: Any,
    options: Options,
    streamer: Any,
    input_ids: Any,
    *,
    generation_config: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    given_processors: Any,
    cache: Any = None,
    source: Source | None = None,
    features: Any = None,
    **inputs: Any,
) -> Call:
    refusals.check_config(generation_config)
    refusals.check_arguments(inputs)
    refusals.check_beams(generation_config, streamer)
    if model.config.model_type in WRAPPERS or model.config.get_text_config() is not model.config:
        inputs = refusals.text_inputs(inputs)
    refusals.check_inputs(input_ids, inputs)
    refusals.check_model_inputs(inputs)

    def unexpanded(rows: Any) -> Any:
        """transformers has made a row for each beam."""
        return None if rows is None else rows[:: generation_config.num_beams or 1]

    ids, mask = unexpanded(input_ids), unexpanded(inputs.get("attention_mask"))
    source = source and Source(*map(unexpanded, source))
    return Call(
        model=model,
        draft_model=draft_model,
        config=generation_config,
        input_ids=ids,
        context=Context.of(ids, mask, unexpanded(inputs.get("position_ids")), source, features),
        cache=cache,
        processors=list(logits_processor),
        given_processors=list(given_processors or ()),
        criteria=stopping_criteria,
        streamer=streamer,
        options=options,
    )


@contextlib.contextmanager
def as_argument_errors(is_generating: Callable[[], bool] | None = None) -> Iterator[None]:
    """An error that is raised while generating comes from the caller's own callbacks, and passes as it is."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        if isinstance(error, SametokenError) or (is_generating and is_generating()):
            raise
        raise ArgumentError(f"transformers refused the arguments: {error}") from error
