"""Puts ragged results back into transformers' padded batches. Past a row's end, ids are pads and floats are zeros."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ..engine.request import EngineRequest, RequestOutput
from .processors import RowLogitsProcessor
from .refusals import EmptyCache
from .replay import replay


@contextlib.contextmanager
def streaming(
    streamer: Any, input_ids: Any, requests: Sequence[EngineRequest], pad_id: int
) -> Iterator[Callable[[RequestOutput], None]]:
    """Yields a function for each output. It sends each column that every row has now reached or will never reach."""
    rows: dict[EngineRequest, list[int]] = {request: [] for request in requests}
    unfinished, num_sent = set(requests), 0

    def send(output: RequestOutput) -> None:
        nonlocal num_sent
        rows[output.request] += output.token_ids
        if output.finish_reason:
            unfinished.remove(output.request)
        while num_sent < min((len(rows[each]) for each in unfinished), default=max(map(len, rows.values()))):
            streamer.put(torch.tensor(_column(rows.values(), num_sent, pad_id)))
            num_sent += 1

    try:
        streamer.put(input_ids.cpu())
        yield send
    finally:
        streamer.end()  # also after an error, or a reader on another thread would wait for ever


def assemble(
    model: Any,
    config: Any,
    input_ids: Any,
    mask: Any,
    pad_id: int,
    results: Sequence[RequestOutput],
    processors: Sequence[RowLogitsProcessor],
    features: Any,
) -> Any:
    rows = [result.token_ids for result in results]
    num_steps = max(map(len, rows))
    columns = torch.tensor([_column(rows, step, pad_id) for step in range(num_steps)], device=input_ids.device)
    sequences = torch.cat([input_ids, columns.T], dim=1)
    if not config.return_dict_in_generate:
        return sequences
    is_replayed = config.output_hidden_states or config.output_attentions
    return (GenerateDecoderOnlyOutput if features is None else GenerateEncoderDecoderOutput)(
        sequences=sequences,
        cache=EmptyCache(model.config, sequences) if config.use_cache and features is None else None,
        scores=_by_step([row.scores for row in processors], num_steps) if config.output_scores else None,
        logits=_by_step([row.logits for row in processors], num_steps) if config.output_logits else None,
        **replay(model, config, input_ids, mask, results, features) if is_replayed else {},
    )


def _column(rows: Iterable[list[int]], step: int, pad_id: int) -> list[int]:
    return [row[step] if step < len(row) else pad_id for row in rows]


def _by_step(rows: list[list[Any]], num_steps: int) -> tuple[Any, ...]:
    blank = torch.zeros_like(rows[0][0])
    return tuple(torch.cat([row[step] if step < len(row) else blank for row in rows]) for step in range(num_steps))
