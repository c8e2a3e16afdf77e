"""Puts ragged results back into transformers' padded batches. Past a row's end, ids are pads and floats are zeros."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import generation

from ..engine.output_processor import join_outputs
from ..engine.request import EngineRequest
from ..engine.request_output import RequestOutput
from .beams import beam_fields
from .call import Call
from .layer_outputs import layer_outputs
from .requests import RowKeeper

# By whether there are beams, and an encoder.
_OUTPUT_CLASSES = {
    (False, False): generation.GenerateDecoderOnlyOutput,
    (False, True): generation.GenerateEncoderDecoderOutput,
    (True, False): generation.GenerateBeamDecoderOnlyOutput,
    (True, True): generation.GenerateBeamEncoderDecoderOutput,
}


@dataclass
class Generated:
    sequences: Any  # padded, with the prompts
    rows: list[list[int]]  # each one's new tokens. A beam search may leave them out
    cut: list[int]  # the rows that the end of the context stopped
    scores: Any  # by step
    logits: Any
    beams: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def streaming(streamer: Any, input_ids: Any) -> Iterator[None]:
    """Sends the prompts and the end, if there is a streamer."""
    if streamer is None:
        yield
        return
    try:
        streamer.put(input_ids.cpu())
        yield
    finally:
        streamer.end()  # also after an error, or a reader on another thread would wait for ever


def stream_columns(
    call: Call, requests: Sequence[EngineRequest], stream: Iterable[RequestOutput]
) -> list[RequestOutput]:
    """Sends the streamer each column once every row has reached it or ended. Returns each request's whole output."""
    parts: dict[EngineRequest, list[RequestOutput]] = {request: [] for request in requests}
    rows: dict[EngineRequest, list[int]] = {request: [] for request in requests}
    unfinished, num_sent = set(requests), 0
    for output in stream:
        parts[output.request].append(output)
        rows[output.request] += output.token_ids
        if output.finish_reason:
            unfinished.remove(output.request)
        while num_sent < min((len(rows[each]) for each in unfinished), default=max(map(len, rows.values()))):
            call.streamer.put(torch.tensor(_column(rows.values(), num_sent, call.pad_id or 0)))
            num_sent += 1
    return list(map(join_outputs, parts.values()))


def assemble(call: Call, results: Sequence[RequestOutput], keepers: Sequence[RowKeeper]) -> Generated:
    """Without a pad token there is no end token either, so only the context's end can leave a gap."""
    device, rows = call.input_ids.device, [result.token_ids for result in results]
    columns = torch.tensor(
        [_column(rows, step, call.pad_id or 0) for step in range(max(map(len, rows)))], device=device
    )
    is_full = [each.finish_reason == "length" and len(each.tokens) < call.max_new_tokens for each in results]
    return Generated(
        torch.cat([call.input_ids.repeat_interleave(len(rows) // len(call.input_ids), 0), columns.T], dim=1),
        rows,
        [row for row, is_cut in enumerate(is_full) if is_cut],
        _by_step([row.kept_scores for row in keepers]) if call.keeps_scores else None,
        _by_step([row.kept_logits for row in keepers]) if call.keeps_logits else None,
        beam_fields(call.config, results, device) if call.num_beams > 1 else {},
    )


def as_model_output(call: Call, generated: Generated, cache: Any) -> Any:
    wants_layers = call.config.output_hidden_states or call.config.output_attentions
    return _OUTPUT_CLASSES[call.num_beams > 1, call.model.config.is_encoder_decoder](
        sequences=generated.sequences,
        cache=cache,
        scores=generated.scores if call.keeps_scores else None,
        logits=generated.logits if call.keeps_logits else None,
        **generated.beams,
        **layer_outputs(call, generated.rows) if wants_layers else {},
    )


def _column(rows: Iterable[list[int]], step: int, pad_id: int) -> list[int]:
    return [row[step] if step < len(row) else pad_id for row in rows]


def _by_step(rows: list[list[Any]]) -> tuple[Any, ...]:
    blank, num_steps = torch.zeros_like(rows[0][0]), max(map(len, rows))
    return tuple(torch.cat([row[step] if step < len(row) else blank for row in rows]) for step in range(num_steps))
