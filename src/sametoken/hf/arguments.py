"""Lets transformers resolve its own arguments, so that its defaults and precedence hold."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from ..errors import ArgumentError, SametokenError
from ..models.families import WRAPPERS
from . import refusals
from .generation import Call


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
    prepared: dict[str, Any] = {}

    def capture(model: Any, input_ids: Any, **arguments: Any) -> None:
        prepared.update(arguments, input_ids=input_ids)

    with as_argument_errors(), _without_padding_warning():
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
        transformers.GenerationMixin.generate(
            model, inputs, generation_config, processors, criteria, custom_generate=capture, **kwargs
        )
    prepared["generation_config"].prompt_lookup_num_tokens = config.prompt_lookup_num_tokens
    return prepared


def merged_config(model: Any, generation_config: Any, kwargs: dict[str, Any]) -> Any:
    """The settings that the caller or the model asks for, in transformers' order of precedence. The rest are None."""
    config = transformers.GenerationConfig() if generation_config is None else copy.deepcopy(generation_config)
    config.update(**model.generation_config.to_dict(), defaults_only=True, allow_custom_entries=True)
    config.update(**kwargs)
    return config


def make_call(
    model: Any,
    draft_model: Any,
    seed: int | None,
    streamer: Any,
    input_ids: Any,
    *,
    generation_config: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    **inputs: Any,
) -> Call:
    refusals.check_config(generation_config)
    refusals.check_arguments(inputs)
    if model.config.model_type in WRAPPERS:
        inputs = refusals.text_inputs(inputs)
    refusals.check_inputs(input_ids, inputs)
    refusals.check_model_inputs(inputs)
    return Call(
        model=model,
        draft_model=draft_model,
        config=generation_config,
        input_ids=input_ids,
        attention_mask=inputs.get("attention_mask"),
        position_ids=inputs.get("position_ids"),
        processors=list(logits_processor),
        criteria=stopping_criteria,
        streamer=streamer,
        seed=seed,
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


@contextlib.contextmanager
def _without_padding_warning() -> Iterator[None]:
    """transformers warns that right padding gives wrong results. Here it does not."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "right-padding" not in str(record.msg)

    logger = logging.getLogger("transformers.generation.utils")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
