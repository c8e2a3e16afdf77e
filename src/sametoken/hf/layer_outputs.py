"""Hidden states and attentions, from one teacher-forced pass of the caller's model over each unpadded row."""

from collections.abc import Sequence
from typing import Any

import torch

from .call import Call
from .torch_rows import evaluating, model_inputs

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


def layer_outputs(call: Call, row_outputs: Sequence[list[int]]) -> dict[str, Any]:
    """Returns them by step and then by layer, as transformers does. The first step covers the whole padded prompt."""
    width, device, source = call.input_ids.shape[1], call.input_ids.device, call.context.source
    length = width + max(map(len, row_outputs)) - 1
    rows: dict[str, list[list[Any]]] = {}
    with evaluating(call.model, needs_attentions=call.config.output_attentions):
        for row, output in enumerate(row_outputs):
            generated = width + torch.arange(len(output) - 1, device=device)
            columns = torch.cat([_columns(call.context.mask, row), generated])
            result = _forward(call, row, output)
            for name in filter(result.get, _AXES):
                layers = [_spread(each[0].to(device), _AXES[name][0], columns, length) for each in result[name]]
                if source:
                    read, source_width = _columns(source.attention_mask, row), source.input_ids.shape[1]
                    layers = [_spread(each, _AXES[name][1], read, source_width) for each in layers]
                rows.setdefault(name, []).append(layers)
    steps = [(0, width), *((column, column + 1) for column in range(width, length))]
    outputs: dict[str, Any] = {name: tuple(map(torch.stack, zip(*each, strict=True))) for name, each in rows.items()}
    for name, layers in outputs.items():
        if axes := _AXES[name][0]:
            outputs[name] = tuple(tuple(_of_step(each, axes, *step) for each in layers) for step in steps)
        elif source:  # transformers encodes each of the caller's rows once
            outputs[name] = tuple(each[:: call.num_repeats] for each in layers)
    return outputs


def _columns(mask: Any, row: int) -> Any:
    return mask[row].nonzero()[:, 0]


def _spread(tensor: Any, axes: Sequence[int], columns: Any, length: int) -> Any:
    """Move each token to its column of the padded batch."""
    for axis in axes:
        shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
        tensor = tensor.new_zeros(shape).index_copy_(axis, columns, tensor)
    return tensor


def _of_step(batch: Any, axes: Sequence[int], start: int, stop: int) -> Any:
    queries = batch.narrow(axes[0] + 1, start, stop - start)
    return queries[..., :stop] if len(axes) == 2 else queries


def _forward(call: Call, row: int, output: list[int]) -> Any:
    model, config, prompt = call.model, call.config, call.context.row(row)
    sequence = torch.cat([prompt.ids, prompt.ids.new_tensor([output])], dim=1)
    # Without a mask, unusual positions would be read as packed sequences.
    read, inputs = model_inputs(prompt.before_last_of(sequence), model, keeps_mask=True)
    return model.base_model(
        **{model.main_input_name: read},
        **inputs,
        use_cache=False,
        return_dict=True,
        output_hidden_states=bool(config.output_hidden_states),
        output_attentions=bool(config.output_attentions),
    )
