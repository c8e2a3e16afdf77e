"""Puts ragged results back into transformers' rectangles. Where a row has ended, ids are pads and floats are zeros."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ..engine.request import Request
from .processors import RowRules
from .replay import replay


@contextlib.contextmanager
def streaming(streamer: Any, input_ids: Any, requests: Sequence[Request], pad_id: int) -> Iterator[Callable[[], None]]:
    """Yields a function that sends the streamer each column that every row has now reached or will never reach."""
    if streamer is None:
        yield lambda: None
        return
    num_sent = 0

    def send_new_columns() -> None:
        nonlocal num_sent
        open_lengths = [len(request.picks) for request in requests if not request.finish_reason]
        while num_sent < min(open_lengths, default=max(len(request.picks) for request in requests)):
            streamer.put(torch.tensor(_column(requests, num_sent, pad_id)))
            num_sent += 1

    try:
        streamer.put(input_ids.cpu())
        yield send_new_columns
    finally:
        streamer.end()  # also after an error, or a reader on another thread would wait for ever


def assemble(
    model: Any,
    config: Any,
    input_ids: Any,
    mask: Any,
    pad_id: int,
    requests: Sequence[Request],
    rules: Sequence[RowRules],
    features: Any,
) -> Any:
    num_steps = max(len(request.picks) for request in requests)
    columns = torch.tensor([_column(requests, step, pad_id) for step in range(num_steps)], device=input_ids.device)
    sequences = torch.cat([input_ids, columns.T], dim=1)
    if not config.return_dict_in_generate:
        return sequences
    is_replayed = config.output_hidden_states or config.output_attentions
    return (GenerateDecoderOnlyOutput if features is None else GenerateEncoderDecoderOutput)(
        sequences=sequences,
        scores=_by_step([row.scores for row in rules], num_steps) if config.output_scores else None,
        logits=_by_step([row.logits for row in rules], num_steps) if config.output_logits else None,
        **replay(model, config, input_ids, mask, requests, features) if is_replayed else {},
    )


def _column(requests: Sequence[Request], step: int, pad_id: int) -> list[int]:
    return [request.picks[step].token_id if step < len(request.picks) else pad_id for request in requests]


def _by_step(rows: list[list[Any]], num_steps: int) -> tuple[Any, ...]:
    blank = torch.zeros_like(rows[0][0])
    return tuple(torch.cat([row[step] if step < len(row) else blank for row in rows]) for step in range(num_steps))
