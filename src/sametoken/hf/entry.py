"""The two ways in. Both let transformers resolve its own arguments, so that its defaults and precedence hold."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..errors import ArgumentError, SametokenError
from . import refusals
from .generation import Call, run


def generate(
    model: Any,
    input_ids: Any = None,
    generation_config: Any = None,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    *,
    assistant_model: Any = None,
    streamer: Any = None,
    tokenizer: Any = None,
    seed: int | None = None,
    **kwargs: Any,
) -> Any:
    """`model.generate(input_ids, ...)`, with each row's result a function of that row alone.

    Padding may be anywhere, and `assistant_model` and `prompt_lookup_num_tokens` work at any batch size. The model is
    converted on the first call, and later calls pick up changes to its weights and LoRA adapters.

    Args:
        model: A transformers model of a supported family, or a PEFT model around one.
        input_ids: [batch, width]. The result comes back on its device.
        generation_config: As in `model.generate`.
        logits_processor: Each is called with one unpadded row, once for each token of its output, in order.
        stopping_criteria: Likewise.
        assistant_model: A smaller model with the same tokenizer. It can change only the speed.
        streamer: As in `model.generate`.
        tokenizer: Needed for `stop_strings`.
        seed: Decides the samples. Without it, one is drawn from torch's global generator.
        **kwargs: `model.generate`'s other arguments.

    Raises:
        SametokenError: For what cannot be honoured, by name, and for invalid arguments.
    """
    model = refusals.unwrap(model)
    input_ids = kwargs.pop("inputs", input_ids)
    for name in refusals.CACHE_ARGUMENTS:
        kwargs.pop(name, None)
    refusals.check_arguments(kwargs)
    prepared: dict[str, Any] = {}

    def capture(model: Any, input_ids: Any, **arguments: Any) -> None:
        prepared.update(arguments, input_ids=input_ids)

    with _as_argument_errors(), _without_padding_warning():
        own = {name: value for name, value in kwargs.items() if name != "prefix_allowed_tokens_fn"}
        config, _ = model._prepare_generation_config(generation_config, **own)
        refusals.check_config(config)
        refusals.check_inputs(input_ids, kwargs)
        criteria = transformers.StoppingCriteriaList(stopping_criteria or [])
        if config.stop_strings is not None:
            if tokenizer is None:
                raise ArgumentError("stop_strings needs the model's tokenizer: pass tokenizer=")
            criteria.append(transformers.StopStringCriteria(tokenizer, config.stop_strings))
        # transformers would act on these itself: it would allocate a cache, or refuse a batch.
        handled = ("stop_strings", "prompt_lookup_num_tokens", "cache_implementation")
        kwargs |= {name: None for name in handled if getattr(config, name) is not None}
        processors = transformers.LogitsProcessorList(logits_processor or [])
        transformers.GenerationMixin.generate(
            model, input_ids, generation_config, processors, criteria, custom_generate=capture, **kwargs
        )
    prepared["generation_config"].prompt_lookup_num_tokens = config.prompt_lookup_num_tokens
    with torch.no_grad():
        return run(_call(model, assistant_model, seed, streamer, **prepared))


def decode(model: Any, input_ids: Any, *, draft_model: Any = None, seed: int | None = None, **kwargs: Any) -> Any:
    """For `model.generate(..., custom_generate=sametoken.hf.decode)`.

    transformers passes no `assistant_model`, `streamer` or `tokenizer` to such a function. Give the first as
    `draft_model`; for the other two, use `generate`.
    """
    # transformers has already sent its streamer the prompt, and a reader would wait for the end for ever.
    if (streamer := sys._getframe(1).f_locals.get("streamer")) is not None:
        streamer.end()
        raise ArgumentError("streamer does not work through custom_generate. Use sametoken.hf.generate")
    return run(_call(refusals.unwrap(model), draft_model, seed, None, input_ids, **kwargs))


def _call(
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
        draft_model=None if draft_model is None else refusals.unwrap(draft_model),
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
def _as_argument_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        if isinstance(error, SametokenError):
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
