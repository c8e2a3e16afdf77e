"""What the drop-in cannot honour, refused by name."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.generation.utils import ALL_CACHE_NAMES

from ..errors import ArgumentError, ModelError
from ..utils.checks import describe

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")

_MODEL_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache_position"}
_MODEL_INPUTS |= {*CACHE_ARGUMENTS, *ALL_CACHE_NAMES}
_OUTPUT_FLAGS = {"output_attentions", "output_hidden_states"}
_ARGUMENTS = ("inputs_embeds", "encoder_outputs", "assistant_tokenizer", "negative_prompt_ids", "custom_generate")
_PIXELS = ("pixel_values", "pixel_values_videos")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# Each setting, and the values at which it does nothing.
_SETTINGS = {
    "num_beam_groups": (None, 1),
    "constraints": (None,),
    "force_words_ids": (None,),
    "penalty_alpha": (None, 0),
    "dola_layers": (None,),
    "guidance_scale": (None, 1),
    "token_healing": (None, False),
    "assistant_early_exit": (None,),
    "assistant_ensemble_weight": (None,),
    "use_mtp": (None, False),
    "speculation_type": (None,),
    "is_assistant": (None, False),
}


def unwrap(model: Any) -> Any:
    """The transformers model inside PEFT's and torch.compile's wrappers."""
    model = getattr(model, "_orig_mod", model)
    # During its own `generate`, PEFT passes on the inner model, with one of the wrapper's methods put on it.
    wrapper = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
    if hasattr(wrapper, "get_base_model"):
        _check_peft(wrapper)
    if hasattr(model, "get_base_model"):
        _check_peft(model)
        config, model = model.generation_config, model.get_base_model()
        model.generation_config = config  # as PEFT's `generate` does
    if not isinstance(model, transformers.PreTrainedModel) or not isinstance(model, transformers.GenerationMixin):
        raise ModelError(f"the model must be a transformers model that generates text, not {type(model).__name__}")
    if model.main_input_name != "input_ids" and model.config.model_type != "whisper":
        raise ModelError(
            f"{type(model).__name__} reads {model.main_input_name}. Besides text, only Whisper is supported"
        )
    return model


def _check_peft(wrapper: Any) -> None:
    for config in wrapper.peft_config.values():
        if config.is_prompt_learning:
            raise ModelError(f"PEFT's {type(config).__name__} is not supported. LoRA is")
        if getattr(config, "alora_invocation_tokens", None):  # only PEFT's own `generate` switches it on
            raise ModelError("a LoRA adapter with alora_invocation_tokens is not supported")


def check_config(config: Any) -> None:
    for name, harmless in _SETTINGS.items():
        if (value := getattr(config, name, None)) not in harmless:
            raise ArgumentError(f"{name}={describe(value)} cannot be honoured: it is not supported")
    if config.cache_implementation == "quantized":  # the other kinds change no result
        raise ArgumentError("cache_implementation='quantized' cannot be honoured: it is not supported")


def check_foreign_cache(config: Any) -> None:
    for name in sorted(_OUTPUT_FLAGS):
        if config.return_dict_in_generate and getattr(config, name):
            raise ArgumentError(f"{name} does not work with a cache that sametoken.hf did not return. Leave that out")


def check_beams(config: Any, streamer: Any) -> None:
    flags = {name: config.return_dict_in_generate and getattr(config, name) for name in sorted(_OUTPUT_FLAGS)}
    for name, value in {"do_sample": config.do_sample, "streamer": streamer is not None, **flags}.items():
        if value and (config.num_beams or 1) > 1:
            raise ArgumentError(f"num_beams={config.num_beams} does not work with {name}")


def check_arguments(arguments: Mapping[str, Any]) -> None:
    for name in (*_ARGUMENTS, *_PIXELS):
        if arguments.get(name) is not None:
            raise ArgumentError(f"{name} is not supported")
    if arguments.get("synced_gpus"):
        raise ArgumentError("synced_gpus is not supported")


def text_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal wrapper's inputs, without what transformers and its processors add even when there is only text."""
    text = dict(inputs)
    if text.pop("mm_encoder_outputs", None):  # transformers has put them through the vision tower already
        raise ArgumentError("pixel_values is not supported, nor is mm_encoder_outputs. Only text is read")
    for name in _TOKEN_TYPES:
        if (types := text.pop(name, None)) is not None and torch.as_tensor(types).any():
            raise ArgumentError(f"{name} marks tokens that are not text, which is not supported")
    positions: Any = text.get("position_ids")
    if torch.is_tensor(positions) and positions.ndim == 3:  # Qwen3.5's are [axis, batch, width]
        if not (positions == positions[0]).all():
            raise ArgumentError("position_ids that differ by axis are not supported. Only text is read")
        text["position_ids"] = positions[0]
    return text


def check_model_inputs(inputs: Mapping[str, Any]) -> None:
    """What is left once transformers has taken its own arguments would go to the model's forward pass."""
    for name, value in inputs.items():
        if value is not None and name not in _MODEL_INPUTS | _OUTPUT_FLAGS:
            raise ArgumentError(f"{name} is not supported")


def check_inputs(input_ids: Any, inputs: Mapping[str, Any], prefix: str = "") -> None:
    if input_ids is None:  # transformers then starts from the BOS token
        return
    if not torch.is_tensor(input_ids) or input_ids.ndim != 2 or input_ids.is_floating_point() or not input_ids.numel():
        raise ArgumentError(f"{prefix}input_ids must be a tensor of ids, [batch, width], not {describe(input_ids)}")
    for name in (f"{prefix}attention_mask", f"{prefix}position_ids"):
        if (tensor := inputs.get(name)) is None:
            continue
        if not torch.is_tensor(tensor) or tensor.shape[1:] != input_ids.shape[1:]:
            raise ArgumentError(
                f"{name} must be a tensor as wide as {prefix}input_ids ({input_ids.shape[1]})."
                " Even with a cache, pass the whole sequence in both"
            )
        is_one_row = name.endswith("position_ids") and len(tensor) and bool((tensor == tensor[0]).all())
        if len(tensor) != len(input_ids) and not is_one_row:
            raise ArgumentError(f"{name} has {len(tensor)} rows, and {prefix}input_ids has {len(input_ids)}")
