"""Generates one column of the whole batch at a time, and calls a caller's callbacks as transformers does.

The caller's processors and criteria get the padded batch. Those that the config asks for still get each prompt's
unpadded rows, so that a row's result stays that of the row alone.
"""

import copy
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from ..backends.devices import sample_on_host
from ..engine.request import EngineRequest
from ..errors import SametokenError
from .batch_model import BatchModel
from .call import Call
from .outputs import Generated
from .processors import apply_steps
from .requests import RowKeeper


class _Callbacks:
    """All the processors and criteria of a call, in transformers' order."""

    def __init__(self, call: Call, keepers: Sequence[RowKeeper]) -> None:
        self.ended: set[int] = set()  # prompts
        self._call, self._keepers = call, keepers
        self._steps = [{type(step): step for step in keeper.steps} for keeper in keepers]

    def process(self, ids: Any, scores: Any) -> Any:
        for step in self._call.processors:
            if self._call.is_callers(step):
                scores = apply_steps([step], ids, scores)
            elif any(type(step) in own for own in self._steps):
                steps = [[own[type(step)]] if type(step) in own else [] for own in self._steps]
                scores = self.process_rows(steps, ids, scores)
        return scores

    def process_rows(self, steps: list[list[Any]], ids: Any, scores: Any) -> Any:
        """Each prompt's rows go through its own steps."""
        parts = zip(steps, self._unpadded(ids), scores.chunk(len(steps)), strict=True)
        return torch.cat(
            [part if i in self.ended else apply_steps(s, own, part) for i, (s, own, part) in enumerate(parts)]
        )

    def stops(self, ids: Any, scores: Any) -> Any:
        verdicts = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        for criterion in self._call.criteria:
            if type(criterion) is transformers.StopStringCriteria:  # a pad must not split a string
                verdict = torch.cat([criterion(own, scores) for own in self._unpadded(ids)])
            else:
                verdict = criterion(ids, scores)
            verdicts = verdicts | torch.as_tensor(verdict, device=ids.device).bool()
        return verdicts

    def _unpadded(self, ids: Any) -> list[Any]:
        outputs = ids[:, self._call.input_ids.shape[1] :].chunk(len(self._keepers))
        prompts = (keeper.token_ids.expand(len(outputs[0]), -1) for keeper in self._keepers)
        return [torch.cat(pair, dim=1) for pair in zip(prompts, outputs, strict=True)]


def sample(call: Call, requests: Sequence[EngineRequest], keepers: Sequence[Any], model: BatchModel) -> Generated:
    """Greedy or sampled, with the engine's own kernel and noise."""
    callbacks, samplers = _Callbacks(call, keepers), [request.new_sampler() for request in requests]
    ids, ended, width = call.input_ids, callbacks.ended, call.input_ids.shape[1]
    histories, cut = [list(request.token_ids) for request in requests], []
    all_scores, all_logits = list[Any](), list[Any]()
    while True:
        logits = model.logits().to(ids.device)
        logits[list(ended)] = 0
        scores = callbacks.process(ids, logits.clone())
        if call.keeps_logits:
            all_logits.append(logits)
        if call.keeps_scores:
            all_scores.append(callbacks.process_rows([each.processors.native for each in keepers], ids, scores.clone()))
            all_scores[-1][list(ended)] = 0
        column, live = [call.pad_id or 0] * len(ids), [row for row in range(len(ids)) if row not in ended]
        raw, adjusted = logits.cpu().numpy(), scores.float().cpu().numpy()
        for row in live:
            metadata = samplers[row].for_next_token(0, histories[row])._replace(adjusted=adjusted[row])
            if (token := sample_on_host(raw[row], metadata)).error:
                raise SametokenError(f"row {row}: {token.error}")
            column[row] = token.token_id
            histories[row].append(token.token_id)
        ids = torch.cat([ids, ids.new_tensor(column)[:, None]], dim=1)
        stops = callbacks.stops(ids, tuple(all_scores) if call.keeps_scores else None).tolist()
        if call.streamer is not None:
            call.streamer.put(torch.tensor(column))
        cut += [row for row in live if not stops[row] and ids.shape[1] - width == requests[row].max_new_tokens]
        ended.update(cut, (row for row in live if stops[row]))
        if len(ended) == len(ids):
            rows = [history[len(each.token_ids) :] for history, each in zip(histories, requests, strict=True)]
            return Generated(ids, rows, sorted(cut), tuple(all_scores), tuple(all_logits))
        model.append(ids[:, -1].tolist(), ended)


def search(call: Call, requests: Sequence[EngineRequest], keepers: Sequence[Any], model: BatchModel) -> Generated:
    """By transformers' own beam search, since callbacks see even the beams that it keeps only to fill its tensors."""
    callbacks, width, cut = _Callbacks(call, keepers), call.input_ids.shape[1], list[int]()

    def stops(ids: Any, scores: Any) -> Any:
        verdicts = callbacks.stops(ids, scores).view(len(requests), -1)
        full = [index for index, each in enumerate(requests) if ids.shape[1] - width >= each.max_new_tokens]
        cut.extend(index for index in full if index not in callbacks.ended and not verdicts[index].all())
        callbacks.ended.update(full)
        verdicts[full] = True
        return verdicts.flatten()

    def process(ids: Any, logprobs: Any) -> Any:
        return callbacks.process(ids, model.logprobs(logprobs))

    config = copy.copy(call.config)
    vars(config).update(output_scores=call.keeps_scores, output_logits=call.keeps_logits, return_dict_in_generate=True)
    vars(config).update(output_attentions=False, output_hidden_states=False, low_memory=False)
    config.max_length = width + call.max_new_tokens
    ids = call.input_ids.repeat_interleave(call.num_beams, 0)
    found = _StandIn(model, callbacks.ended)._beam_search(ids, process, stops, config, use_cache=True, cache=None)  # noqa: SLF001
    beams = {"sequences_scores": found.sequences_scores, "beam_indices": found.beam_indices}
    return Generated(found.sequences, [], cut, found.scores, found.logits, beams)


class _StandIn(transformers.GenerationMixin):  # type: ignore[misc]
    """What transformers' beam search takes for the model."""

    config = SimpleNamespace(is_encoder_decoder=False)

    def __init__(self, model: BatchModel, ended: Collection[int]) -> None:
        self._model, self._ended = model, ended

    def __call__(self, input_ids: Any, **_: Any) -> Any:
        self._model.append(input_ids[:, -1].tolist(), self._ended)
        return self._prefill()

    def prepare_inputs_for_generation(self, input_ids: Any, **_: Any) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def _prefill(self, *_: Any, **__: Any) -> Any:
        return SimpleNamespace(logits=self._model.logits()[:, None])

    def _update_model_kwargs_for_generation(self, outputs: Any, inputs: dict[str, Any], **_: Any) -> dict[str, Any]:
        return inputs

    def _reorder_cache(self, cache: None, parents: Any) -> None:
        self._model.reorder(parents.tolist())
