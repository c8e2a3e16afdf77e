"""From the engine's outputs to the results that users get."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..backends.sampling import SampledToken
from ..outputs import Completion, Delta, Score
from .request import EngineRequest, RequestOutput


def to_completion(output: RequestOutput) -> Completion:
    """From a whole output."""
    assert output.finish_reason
    assert output.stats
    return Completion(
        text=output.text,
        token_ids=output.token_ids,
        logprobs=[token.logprob for token in output.tokens],
        top_logprobs=_top_logprobs(output.request, output.tokens),
        prompt_token_ids=list(output.request.prompt_token_ids),
        finish_reason=output.finish_reason,
        error=output.error,
        beam_score=output.beam_score,
        seed=output.request.seed,
        stats=output.stats,
    )


def to_score(output: RequestOutput) -> Score:
    """From a whole output."""
    assert output.stats
    request = output.request
    num_context, num_failed = (
        len(request.token_ids) - request.num_scored,
        request.num_scored - len(output.prompt_scores),
    )
    scores = [*output.prompt_scores, *[SampledToken(-1, math.nan, {})] * num_failed]
    return Score(
        prompt_token_ids=list(request.prompt_token_ids) if request.encoder_input else request.token_ids[:num_context],
        token_ids=request.token_ids[num_context:],
        logprobs=[score.logprob for score in scores],
        top_logprobs=_top_logprobs(request, scores),
        is_greedy=[score.token_id for score in scores] == request.token_ids[num_context:],
        error=output.error,
        stats=output.stats,
    )


def join_outputs(parts: Sequence[RequestOutput]) -> RequestOutput:
    """One output that holds all that a streamed request has produced so far."""
    return replace(
        parts[-1],
        first_index=0,
        tokens=tuple(token for part in parts for token in part.tokens),
        text="".join(part.text for part in parts),
        prompt_scores=parts[0].prompt_scores,
    )


class DeltaBuilder:
    """For one stream. It keeps each request's outputs, so that the last delta can hold the whole completion."""

    def __init__(self) -> None:
        self._parts: dict[EngineRequest, list[RequestOutput]] = defaultdict(list)

    def to_delta(self, output: RequestOutput) -> Delta:
        request = output.request
        self._parts[request].append(output)
        return Delta(
            index=request.sample_index,
            text=output.text,
            token_ids=output.token_ids,
            logprobs=[token.logprob for token in output.tokens],
            top_logprobs=_top_logprobs(request, output.tokens),
            completion=to_completion(join_outputs(self._parts.pop(request))) if output.finish_reason else None,
        )


def _top_logprobs(request: EngineRequest, tokens: Sequence[SampledToken]) -> list[dict[int, float]]:
    return [dict(token.top_logprobs) for token in tokens] if request.params.top_logprobs else []
