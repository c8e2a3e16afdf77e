"""Turns a request's parameters into the choices that a backend makes."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

from ..backends.choice import Choice, Policy
from ..request import SamplingParams


class Sampler:
    """It keeps no state: a choice depends only on the tokens before it, whether they are committed or drafted."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        seed: int,
        choice_number: int,
        stop_ids: frozenset[int],
        source_key: bytes = b"",
    ) -> None:
        self._num_prompt_tokens = len(prompt)
        self._min_tokens = params.min_tokens
        self._bias = params.logit_bias
        self._early_bias = {**(params.logit_bias or {}), **dict.fromkeys(stop_ids, -math.inf)}
        self._policy = Policy(
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            noise_key=_noise_key(seed, prompt, choice_number, source_key) if params.temperature else 0,
            num_top_logprobs=params.top_logprobs,
            processed_logprobs=params.logprobs_mode == "processed",
        )
        self._draft_policy = replace(self._policy, num_top_logprobs=0, processed_logprobs=False)

    def choice(self, row: int, history: Sequence[int], *, for_draft: bool = False) -> Choice:
        """How to choose the token that follows `history`, which starts with the prompt.

        A draft model gets the same noise as the target, which is why the two agree as often as they do.
        """
        index = len(history) - self._num_prompt_tokens
        bias = self._early_bias if index < self._min_tokens else self._bias
        return Choice(row, self._draft_policy if for_draft else self._policy, index, history, bias)

    def scoring(self, row: int, token_id: int) -> Choice:
        return Choice(row, Policy(num_top_logprobs=self._policy.num_top_logprobs), scored_token=token_id)


def _noise_key(seed: int, prompt: Sequence[int], choice_number: int, source_key: bytes) -> int:
    """Without the prompt and its source in the key, one seed over many prompts would correlate their samples."""
    digest = hashlib.sha256(f"{seed} {choice_number} {list(prompt)}".encode() + source_key).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
