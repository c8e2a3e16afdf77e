"""Lets transformers resolve its own arguments, so that its defaults and precedence hold."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from ..errors import ArgumentError, SametokenError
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
        own = {name: value for name, value in kwargs.items() if name != "prefix_allowed_tokens_fn"}
        config, _ = model._prepare_generation_config(generation_config, **own)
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
def as_argument_errors(unless: Callable[[], bool] = bool) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        if isinstance(error, SametokenError) or unless():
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
