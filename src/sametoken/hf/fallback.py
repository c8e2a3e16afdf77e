"""For a model that the engine cannot run: each row goes alone and unpadded through the caller's own model."""

import copy
import sys
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from ..backends.cache_spec import CacheLayout
from ..backends.devices import sample_on_host
from ..backends.sampling import SampledToken
from ..engine.cache_limits import CacheLimits
from ..engine.input_processor import InputProcessor
from ..engine.request import EngineRequest, RequestOutput, SourceText
from ..errors import ArgumentError, ModelError
from ..sampling.logits_processor import LogitsRow
from ..utils import checks
from .beams import RowBeamRules
from .call import Options
from .outputs import Send
from .quiet import quiet_generation
from .replay import evaluating

_warned: weakref.WeakSet[Any] = weakref.WeakSet()


def warn_once(model: Any, consequence: str, error: ModelError) -> None:
    if model not in _warned:
        _warned.add(model)
        warnings.warn(f"sametoken {consequence}. The cause: {error}", stacklevel=5)


class Fallback:
    """It stands in for the engine: it takes the same requests, and samples with the same kernel and noise."""

    def __init__(self, model: Any, config: Any) -> None:
        self._model, self._config = model, config
        limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
        limit = limit if limit > 0 else sys.maxsize
        self.inputs = InputProcessor(_vocab_size(model), limit, limit, CacheLimits(CacheLayout(()), ()))

    def run(self, requests: Sequence[EngineRequest], send: Send | None) -> list[RequestOutput]:
        results: list[RequestOutput] = []
        with evaluating(self._model), torch.no_grad():
            for request in requests:
                if not request.beams:
                    results.append(self._sample(request, send or (lambda output: None)))
                elif not request.sample_index:
                    results += self._search([each for each in requests if each.beams is request.beams])
        return results

    def _sample(self, request: EngineRequest, send: Send) -> RequestOutput:
        row = _Row(request, send)
        self._decode("_sample", request, [row.choose], [row.has_ended], num_beams=1, return_dict_in_generate=False)
        return replace(row.last_output(), first_index=0, tokens=tuple(row.tokens))

    def _search(self, requests: list[EngineRequest]) -> list[RequestOutput]:
        """transformers' own, since only it can reorder every kind of cache."""
        rules, start = requests[0].beams and requests[0].beams.rules, len(requests[0].token_ids)
        assert isinstance(rules, RowBeamRules)
        criteria = [transformers.MaxLengthCriteria(start + requests[0].max_new_tokens), *rules.criteria]
        criteria += [transformers.EosTokenCriteria(list(rules.eos_token_ids))] if rules.eos_token_ids else []
        flags = {"return_dict_in_generate": True, "output_scores": True, "output_logits": rules.keeps_logits}
        found = self._decode(
            "_beam_search", requests[0], rules.steps, criteria, num_return_sequences=len(requests), **flags
        )
        rules.kept_scores, rules.kept_logits, results = list(found.scores), list(found.logits or ()), []
        for rank, request in enumerate(requests):
            parents = tuple(parent for parent in found.beam_indices[rank].tolist() if parent >= 0)
            tokens = [SampledToken(each, 0.0, {}) for each in found.sequences[rank, start:][: len(parents)].tolist()]
            output = _output(request, 0, tokens, "stop")
            results.append(replace(output, beam_score=float(found.sequences_scores[rank]), beam_parents=parents))
        return results

    def _decode(self, loop: str, request: EngineRequest, steps: list[Any], criteria: list[Any], **settings: Any) -> Any:
        """transformers prepares the inputs and the cache, and runs one of its loops with these steps alone."""
        model, device = self._model, self._model.device

        def decode(model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, **arguments: Any) -> Any:
            lists = transformers.LogitsProcessorList(steps), transformers.StoppingCriteriaList(criteria)
            return getattr(model, loop)(input_ids, *lists, **arguments)

        ids = torch.tensor([request.prompt_token_ids], device=device)
        inputs = {"attention_mask": torch.ones_like(ids)}
        if isinstance(request.encoder_input, SourceText):
            inputs["decoder_input_ids"] = ids.new_tensor([request.token_ids])
            settings["decoder_start_token_id"] = request.token_ids[0]  # or transformers may add another
        elif request.positions and request.positions != list(range(len(request.positions))):
            inputs["position_ids"] = ids.new_tensor([request.positions])
        config = copy.deepcopy(self._config)
        own: dict[str, Any] = {
            "do_sample": False,
            "num_return_sequences": 1,
            "output_attentions": False,
            "output_hidden_states": False,
        }
        own |= {"max_new_tokens": request.max_new_tokens, "max_length": None, "min_length": 0, "min_new_tokens": None}
        vars(config).update(own | settings, prompt_lookup_num_tokens=None)
        with quiet_generation():
            return transformers.GenerationMixin.generate(
                model, ids, config, custom_generate=decode, stop_strings=None, **inputs
            )


class _Row:
    """A logits processor that leaves transformers' greedy loop no choice, and a criterion that ends it."""

    def __init__(self, request: EngineRequest, send: Send) -> None:
        self.tokens: list[SampledToken] = []
        self._request, self._send, self._sampler = request, send, request.new_sampler()
        self._history, self._is_last = list(request.token_ids), False

    def choose(self, input_ids: Any, scores: Any) -> Any:
        request, logits = self._request, scores[0].float().cpu().numpy()
        metadata = self._sampler.for_next_token(0, self._history)
        if request.logits_processor:
            metadata = request.logits_processor.process(metadata, LogitsRow(len(logits), logits.copy))
        self.tokens.append(token := sample_on_host(logits, metadata))
        self._history.append(token.token_id)
        self._is_last = bool(
            token.error or (request.logits_processor and request.logits_processor.commit(token.token_id))
        )
        self._is_last |= token.token_id in request.stop_token_ids
        if not token.error:
            self._send(self.last_output())
        return torch.full_like(scores, -torch.inf).index_fill(1, input_ids.new_tensor([max(token.token_id, 0)]), 0)

    def has_ended(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        return input_ids.new_full([1], bool(self.last_output().finish_reason), dtype=torch.bool)

    def last_output(self) -> RequestOutput:
        is_full = len(self.tokens) == self._request.max_new_tokens
        reason = "stop" if self._is_last else "length" if is_full else None
        return replace(
            _output(self._request, len(self.tokens) - 1, self.tokens[-1:], reason), error=self.tokens[-1].error
        )


def _output(request: EngineRequest, first_index: int, tokens: list[SampledToken], reason: Any) -> RequestOutput:
    return RequestOutput(
        request=request, first_index=first_index, tokens=tuple(tokens), text="", prompt_scores=(), finish_reason=reason
    )


def _vocab_size(model: Any) -> int:
    """The larger side's, where an encoder and a decoder differ."""
    sides = (model.config.get_text_config(decoder=True), model.config.get_text_config(encoder=True))
    names = ("vocab_size", "decoder_vocab_size", "src_vocab_size", "tgt_vocab_size")
    return max((getattr(side, name, None) or 0 for side in sides for name in names), default=0) or 2**31


def check_options(options: Options, error: ModelError) -> None:
    checks.optional_integer("threads", options.threads, 1)
    if options.quantize:
        raise ArgumentError(f"quantize needs a model that the engine can run. The cause: {error}")
