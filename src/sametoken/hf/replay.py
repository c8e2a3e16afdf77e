"""Hidden states and attentions, from one teacher-forced pass of the caller's model over each unpadded row."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..engine.request import RequestOutput
from .modules import attention_implementation

_OF_ENCODER = ("encoder_hidden_states", "encoder_attentions")
# For each output of a decoder, its axes that run over tokens, without the batch's.
_TOKEN_AXES = {
    "hidden_states": (0,),
    "decoder_hidden_states": (0,),
    "attentions": (1, 2),
    "decoder_attentions": (1, 2),
    "cross_attentions": (1,),
}


def replay(
    model: Any, config: Any, input_ids: Any, mask: Any, outputs_by_row: Sequence[RequestOutput], features: Any
) -> dict[str, Any]:
    """By step and then by layer, as transformers gives them: the first step covers the whole padded prompt."""
    width, device = input_ids.shape[1], input_ids.device
    length = width + max(len(output.tokens) for output in outputs_by_row) - 1
    rows: dict[str, list[list[Any]]] = {}
    with _replaying(model, needs_attentions=config.output_attentions):
        for row, output in enumerate(outputs_by_row):
            prompt_columns = torch.arange(width) if mask is None else mask[row].nonzero()[:, 0].cpu()
            columns = torch.cat([prompt_columns, width + torch.arange(len(output.tokens) - 1)]).to(device)
            result = _forward(model, config, output, None if features is None else features[row : row + 1])
            for name in filter(result.get, (*_OF_ENCODER, *_TOKEN_AXES)):
                axes = _TOKEN_AXES.get(name, ())
                rows.setdefault(name, []).append(
                    [_spread(t[0].to(device), axes, columns, length) for t in result[name]]
                )
    steps = [(0, width), *((column, column + 1) for column in range(width, length))]
    outputs: dict[str, Any] = {name: tuple(map(torch.stack, zip(*each, strict=True))) for name, each in rows.items()}
    for name in outputs.keys() & _TOKEN_AXES.keys():
        outputs[name] = tuple(tuple(_of_step(t, _TOKEN_AXES[name], *step) for t in outputs[name]) for step in steps)
    return outputs


def _spread(tensor: Any, axes: Sequence[int], columns: Any, length: int) -> Any:
    """Move each token to its column of the padded batch."""
    for axis in axes:
        shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
        tensor = tensor.new_zeros(shape).index_copy_(axis, columns, tensor)
    return tensor


def _of_step(batch: Any, axes: Sequence[int], start: int, stop: int) -> Any:
    queries = batch.narrow(axes[0] + 1, start, stop - start)
    return queries[..., :stop] if len(axes) == 2 else queries


def _forward(model: Any, config: Any, output: RequestOutput, features: Any) -> Any:
    request = output.request
    token_ids = torch.tensor([request.token_ids + output.token_ids[:-1]], device=model.device)
    positions = request.positions or list(range(len(request.token_ids)))
    inputs = {
        "input_ids": token_ids,
        "attention_mask": torch.ones_like(token_ids),  # or unusual positions would be read as packed sequences
        "position_ids": token_ids.new_tensor(
            [[*positions, *range(positions[-1] + 1, positions[-1] + len(output.tokens))]]
        ),
    }
    if features is not None:
        inputs = {f"decoder_{name}": value for name, value in inputs.items()}
        inputs["input_features"] = features.to(model.device, model.dtype)
    return model.base_model(
        **inputs,
        use_cache=False,
        return_dict=True,
        output_hidden_states=bool(config.output_hidden_states),
        output_attentions=bool(config.output_attentions),
    )


@contextlib.contextmanager
def _replaying(model: Any, *, needs_attentions: bool) -> Iterator[None]:
    """No dropout, and an attention implementation that has weights to return. The model is left as it was."""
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
