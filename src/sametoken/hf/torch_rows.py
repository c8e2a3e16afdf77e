"""Runs the caller's own model one token at a time, as transformers' decoding loops do."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers

from .batch_model import BatchModel
from .call import Context
from .edits import attention_implementation
from .quiet import quiet_generation

# The drop-in's own loop applies the caller's settings. These only let transformers prepare the model's inputs.
_PREPARING: dict[str, Any] = {"do_sample": False, "num_return_sequences": 1}
_PREPARING |= {"output_attentions": False, "output_hidden_states": False}
_PREPARING |= {"max_length": None, "min_length": 0, "min_new_tokens": None, "prompt_lookup_num_tokens": None}


def prepare_generation(model: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Runs transformers' `generate` up to its decoding loop, and returns the arguments that the loop would get."""

    def capture(model: Any, input_ids: Any, **arguments: Any) -> dict[str, Any]:
        return {**arguments, "input_ids": input_ids}

    return dict(transformers.GenerationMixin.generate(model, *args, custom_generate=capture, **kwargs))


class TorchRows(BatchModel):
    """Rows that go through the model together. With beams, each row of the context becomes `num_beams` rows."""

    def __init__(self, model: Any, config: Any, context: Context, max_new_tokens: int, cache: Any = None) -> None:
        config, self._model, self._has_begun = copy.deepcopy(config), model, False
        vars(config).update(_PREPARING, max_new_tokens=max_new_tokens)
        read, inputs = model_inputs(context, model, keeps_mask=cache is not None)
        if model.config.is_encoder_decoder:
            config.decoder_start_token_id = int(context.ids[0, 0])  # or transformers may add another
        inputs |= {"stop_strings": None, "cache_implementation": None} | ({} if cache is None else {"cache": cache})
        with quiet_generation():
            self._inputs = prepare_generation(model, read, config, **inputs)
        self._ids, self._config = self._inputs.pop("input_ids"), self._inputs.pop("generation_config")
        del self._inputs["logits_processor"], self._inputs["stopping_criteria"]

    @property
    def cache(self) -> Any:
        return self._inputs.get("cache")

    def logits(self) -> Any:
        """Of each row's next token. Call it once for each token."""
        model = self._model
        if self._has_begun:
            count = 1 if self._inputs["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(self._ids, next_sequence_length=count, **self._inputs)
            outputs = model(**inputs, return_dict=True)
        else:
            outputs, self._has_begun = model._prefill(self._ids, self._config, self._inputs), True  # noqa: SLF001
        self._inputs = model._update_model_kwargs_for_generation(  # noqa: SLF001 (a step of transformers' loops)
            outputs, self._inputs, is_encoder_decoder=model.config.is_encoder_decoder
        )
        return outputs.logits[:, -1].to(torch.float32, copy=True)

    def reorder(self, parents: list[int]) -> None:
        rows = self._ids.new_tensor(parents)
        self._ids = self._ids[rows]
        if self.cache is not None and hasattr(self._model, "_reorder_cache"):
            self._inputs["cache"] = self._model._reorder_cache(self.cache, rows)  # noqa: SLF001
        elif self.cache is not None:
            self.cache.reorder_cache(rows)

    def append(self, token_ids: list[int], ended: Collection[int] = ()) -> None:
        """Rows that have ended stay in the batch, as they do in transformers."""
        self._ids = torch.cat([self._ids, self._ids.new_tensor(token_ids)[:, None]], dim=1)


def model_inputs(context: Context, model: Any, *, keeps_mask: bool) -> tuple[Any, dict[str, Any]]:
    """Returns the model's main input, and its other inputs by name."""
    inputs = {"attention_mask": context.mask}
    if context.has_own_positions or (context.features is not None and not context.mask.all()):
        inputs["position_ids"] = context.positions
    if not model.config.is_encoder_decoder:
        return context.ids.to(model.device), {name: each.to(model.device) for name, each in inputs.items()}
    if context.mask.all() and not keeps_mask:
        del inputs["attention_mask"]  # some decoders take none
    inputs = {f"decoder_{name}": each for name, each in {**inputs, "input_ids": context.ids}.items()}
    if context.source:
        inputs["attention_mask"] = context.source.attention_mask
    read = context.source.input_ids if context.source else context.features.to(model.dtype)
    return read.to(model.device), {name: each.to(model.device) for name, each in inputs.items()}


@contextlib.contextmanager
def evaluating(model: Any, *, needs_attentions: bool = False) -> Iterator[None]:
    """No dropout, and if need be an attention that has weights to return. The model is left as it was."""
    training, implementation = [each for each in model.modules() if each.training], attention_implementation(model)
    switches = needs_attentions and implementation != "eager"
    try:
        for module in training:
            module.training = False
        if switches:
            model.set_attn_implementation("eager")
        yield
    finally:
        if switches:
            model.set_attn_implementation(implementation)
        for module in training:
            module.training = True
