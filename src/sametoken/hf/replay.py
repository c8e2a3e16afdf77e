"""Hidden states and attentions, from one teacher-forced pass of the caller's model over each unpadded row."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..engine.request import RequestOutput
from .call import Call
from .modules import attention_implementation

# For each output, without the batch's axis: those that run over the decoder's tokens, and over the encoder's.
_AXES: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "hidden_states": ((0,), ()),
    "decoder_hidden_states": ((0,), ()),
    "encoder_hidden_states": ((), (0,)),
    "attentions": ((1, 2), ()),
    "decoder_attentions": ((1, 2), ()),
    "cross_attentions": ((1,), (2,)),
    "encoder_attentions": ((), (1, 2)),
}


def replay(call: Call, outputs_by_row: Sequence[RequestOutput]) -> dict[str, Any]:
    """By step and then by layer, as transformers gives them: the first step covers the whole padded prompt."""
    width, device = call.input_ids.shape[1], call.input_ids.device
    length = width + max(len(output.tokens) for output in outputs_by_row) - 1
    rows: dict[str, list[list[Any]]] = {}
    with evaluating(call.model, needs_attentions=call.config.output_attentions):
        for row, output in enumerate(outputs_by_row):
            generated = width + torch.arange(len(output.tokens) - 1, device=device)
            columns = torch.cat([_columns(call.input_ids, call.attention_mask, row), generated])
            result = _forward(call, row, output)
            for name in filter(result.get, _AXES):
                layers = [_spread(each[0].to(device), _AXES[name][0], columns, length) for each in result[name]]
                if call.source:
                    read, source_width = _columns(*call.source, row), call.source.input_ids.shape[1]
                    layers = [_spread(each, _AXES[name][1], read, source_width) for each in layers]
                rows.setdefault(name, []).append(layers)
    steps = [(0, width), *((column, column + 1) for column in range(width, length))]
    outputs: dict[str, Any] = {name: tuple(map(torch.stack, zip(*each, strict=True))) for name, each in rows.items()}
    for name, layers in outputs.items():
        if axes := _AXES[name][0]:
            outputs[name] = tuple(tuple(_of_step(each, axes, *step) for each in layers) for step in steps)
        elif call.source:  # transformers encodes each of the caller's rows once
            outputs[name] = tuple(each[:: call.num_repeats] for each in layers)
    return outputs


def _columns(input_ids: Any, mask: Any, row: int) -> Any:
    return torch.arange(input_ids.shape[1], device=input_ids.device) if mask is None else mask[row].nonzero()[:, 0]


def _spread(tensor: Any, axes: Sequence[int], columns: Any, length: int) -> Any:
    """Move each token to its column of the padded batch."""
    for axis in axes:
        shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
        tensor = tensor.new_zeros(shape).index_copy_(axis, columns, tensor)
    return tensor


def _of_step(batch: Any, axes: Sequence[int], start: int, stop: int) -> Any:
    queries = batch.narrow(axes[0] + 1, start, stop - start)
    return queries[..., :stop] if len(axes) == 2 else queries


def _forward(call: Call, row: int, output: RequestOutput) -> Any:
    model, config, request = call.model, call.config, output.request
    token_ids = torch.tensor([request.token_ids + output.token_ids[:-1]], device=model.device)
    inputs = {
        "input_ids": token_ids,
        "attention_mask": torch.ones_like(token_ids),  # or unusual positions would be read as packed sequences
    }
    if (positions := request.positions) and positions != list(range(len(positions))):
        generated = range(positions[-1] + 1, positions[-1] + len(output.tokens))
        inputs["position_ids"] = token_ids.new_tensor([[*positions, *generated]])
    if model.config.is_encoder_decoder:
        inputs = {f"decoder_{name}": value for name, value in inputs.items()}
    if call.source:
        inputs["input_ids"] = token_ids.new_tensor([request.prompt_token_ids])
    elif call.features is not None:
        inputs["input_features"] = call.features[row : row + 1].to(model.device, model.dtype)
    return model.base_model(
        **inputs,
        use_cache=False,
        return_dict=True,
        output_hidden_states=bool(config.output_hidden_states),
        output_attentions=bool(config.output_attentions),
    )


@contextlib.contextmanager
def evaluating(model: Any, *, needs_attentions: bool = False) -> Iterator[None]:
    """No dropout, and if need be an attention that has weights to return. The model is left as it was."""
    modes, implementation = {module: module.training for module in model.modules()}, attention_implementation(model)
    switches = needs_attentions and implementation != "eager"
    try:
        model.eval()
        if switches:
            model.set_attn_implementation("eager")
        yield
    finally:
        if switches:
            model.set_attn_implementation(implementation)
        for module, mode in modes.items():
            module.training = mode
