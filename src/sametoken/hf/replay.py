"""Hidden states and attentions, from one teacher-forced pass of the caller's model over each unpadded row."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..engine.request import Request


def replay(model: Any, config: Any, input_ids: Any, mask: Any, requests: Sequence[Request]) -> tuple[Any, Any]:
    """Both by step and then by layer, as transformers gives them: the first step covers the whole padded prompt."""
    width, device = input_ids.shape[1], input_ids.device
    length = width + max(len(request.picks) for request in requests) - 1
    hidden: list[Any] = []
    attention: list[Any] = []
    with _replaying(model, needs_attentions=config.output_attentions):
        for row, request in enumerate(requests):
            prompt_columns = torch.arange(width) if mask is None else mask[row].nonzero()[:, 0].cpu()
            columns = torch.cat([prompt_columns, width + torch.arange(len(request.picks) - 1)]).to(device)
            result = _forward(model, config, request)
            for layer, states in enumerate(result.hidden_states or ()):
                if not row:
                    hidden.append(torch.zeros(len(requests), length, states.shape[-1]).to(device, states.dtype))
                hidden[layer][row, columns] = states[0].to(device)
            for layer, weights in enumerate(result.attentions or ()):
                if not row:
                    attention.append(
                        torch.zeros(len(requests), weights.shape[1], length, length).to(device, weights.dtype)
                    )
                attention[layer][row][:, columns[:, None], columns] = weights[0].to(device)
    steps = [(0, width), *((column, column + 1) for column in range(width, length))]
    hidden_steps = tuple(tuple(layer[:, start:stop] for layer in hidden) for start, stop in steps)
    attention_steps = tuple(tuple(layer[:, :, start:stop, :stop] for layer in attention) for start, stop in steps)
    return hidden_steps if hidden else None, attention_steps if attention else None


def _forward(model: Any, config: Any, request: Request) -> Any:
    token_ids = torch.tensor([request.sequence.token_ids[:-1]], device=model.device)
    return model.base_model(
        input_ids=token_ids,
        attention_mask=torch.ones_like(token_ids),  # or unusual positions would be read as packed sequences
        position_ids=token_ids.new_tensor([request.sequence.positions(0, token_ids.shape[1])]),
        use_cache=False,
        return_dict=True,
        output_hidden_states=bool(config.output_hidden_states),
        output_attentions=bool(config.output_attentions),
    )


@contextlib.contextmanager
def _replaying(model: Any, *, needs_attentions: bool) -> Iterator[None]:
    """No dropout, and an attention implementation that has weights to return. The model is left as it was."""
    modes, implementation = {module: module.training for module in model.modules()}, model.config._attn_implementation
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
