"""The drop-in's two public functions."""

import inspect
from typing import Any

import torch
import transformers

from ..errors import ArgumentError
from ..utils import checks
from . import caches, refusals
from .arguments import make_call, resolve, resolve_sourced
from .call import Options
from .generation import run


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
    threads: int | None = None,
    quantize: str | None = None,
    fallback: bool = True,
    **kwargs: Any,
) -> Any:
    """`model.generate(input_ids, ...)`, with each row's result a function of that row alone.

    Padding may be anywhere, and `assistant_model` and `prompt_lookup_num_tokens` work at any batch size. The model is
    converted on the first call, and later calls pick up changes to its weights and LoRA adapters.

    Args:
        model: A transformers model that generates text, or a PEFT model around one.
        input_ids: [batch, width], or for Whisper `input_features`. The result comes back on its device.
        generation_config: As in `model.generate`.
        logits_processor: As in `model.generate`: each gets the whole padded batch, once for each step.
        stopping_criteria: Likewise.
        assistant_model: A smaller model with the same tokenizer. It can change only the speed.
        streamer: As in `model.generate`.
        tokenizer: Needed for `stop_strings`.
        seed: Decides the samples. Without it, one is drawn from torch's global generator.
        threads: The engine's. By default, one for each physical core.
        quantize: "int8" or "int4" rounds sametoken's copy of the weights.
        fallback: Whether a model that the engine cannot run goes row by row through its own forward pass, with a
            warning. Otherwise it is refused.
        **kwargs: `model.generate`'s other arguments.

    Raises:
        SametokenError: For what cannot be honoured, by name, and for invalid arguments.
    """
    model, options = refusals.unwrap(model), Options(seed, threads, quantize, checks.flag("fallback", fallback))
    input_ids = kwargs.pop("inputs", input_ids)
    passed = [kwargs.pop(name, None) for name in refusals.CACHE_ARGUMENTS]
    cache = next((each for each in passed if each is not None), None)
    refusals.check_arguments(kwargs)
    draft_model = None if assistant_model is None else refusals.unwrap(assistant_model)
    if model.config.is_encoder_decoder and model.config.model_type == "whisper":
        from . import whisper  # it imports transformers' Whisper

        features, own = (
            kwargs.pop("input_features", input_ids),
            {"options": options, "streamer": streamer, "tokenizer": tokenizer, "cache": cache},
        )
        lists = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
        return whisper.generate(
            model, features, draft_model, own, {**kwargs, **lists, "generation_config": generation_config}
        )
    refusals.check_inputs(input_ids, kwargs)
    prepare = resolve_sourced if model.config.is_encoder_decoder else resolve
    prepared = prepare(model, input_ids, generation_config, logits_processor, stopping_criteria, tokenizer, kwargs)
    mask = kwargs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    if model.config.is_encoder_decoder and mask is None and not caches.is_blank(cache):
        raise ArgumentError("with a cache, pass the whole sequence in decoder_input_ids and decoder_attention_mask")
    caches.check_length(prepared["input_ids"], mask, cache)
    with torch.no_grad():
        return run(make_call(model, draft_model, options, streamer, **prepared | {"cache": cache}))


def decode(
    model: Any,
    input_ids: Any,
    *,
    draft_model: Any = None,
    seed: int | None = None,
    threads: int | None = None,
    quantize: str | None = None,
    fallback: bool = True,
    **kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=sametoken.hf.decode)`.

    transformers passes no `assistant_model`, `streamer` or `tokenizer` to such a function. Give the first as
    `draft_model`; for the other two, use `generate`.
    """
    arguments = _arguments_of_generate()
    if (streamer := arguments.get("streamer")) is not None:
        streamer.end()  # it has been sent the prompt, and a reader would wait for the end for ever
        raise ArgumentError("streamer does not work through custom_generate. Use sametoken.hf.generate")
    if model.config.is_encoder_decoder:
        raise ArgumentError("through custom_generate, transformers would run the encoder. Use sametoken.hf.generate")
    draft_model = None if draft_model is None else refusals.unwrap(draft_model)
    options = Options(seed, threads, quantize, checks.flag("fallback", fallback))
    cache = kwargs.pop("cache", None)
    cache = cache if getattr(cache, "_is_user_defined", False) else None  # or else transformers has just made it
    caches.check_length(input_ids, arguments.get("kwargs", kwargs).get("attention_mask"), cache)
    kwargs |= {"cache": cache, "given_processors": arguments.get("logits_processor", kwargs["logits_processor"])}
    return run(make_call(refusals.unwrap(model), draft_model, options, None, input_ids, **kwargs))


def _arguments_of_generate() -> dict[str, Any]:
    """transformers drops the streamer and merges the processors before it calls a `custom_generate`.

    So only its frame shows what the caller gave.
    """
    frame, code = inspect.currentframe(), inspect.unwrap(transformers.GenerationMixin.generate).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
