"""Turns a request's parameters into the metadata that a backend samples by."""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..backends.sampling import SamplingMetadata, SamplingSettings
from ..inputs import ResolvedParams
from ..utils.checks import LARGEST_NUMBER
from .bans import Bans


class SequenceSampler:
    """It keeps no state: a sample depends only on the tokens before it, whether they are committed or drafted."""

    def __init__(
        self,
        params: ResolvedParams,
        prompt: Sequence[int],
        seed: int,
        sample_index: int,
        stop_token_ids: frozenset[int],
        encoder_key: bytes = b"",
        forced: Mapping[int, int] | None = None,
        source: Sequence[int] | None = None,
    ) -> None:
        """`forced` has the token that must stand at an index of the output. `source` is an encoder's input."""
        self._forced = {index: {token: LARGEST_NUMBER} for index, token in (forced or {}).items()}
        self._num_prompt_tokens = len(prompt)
        self._min_tokens = params.min_tokens
        self._penalty_window = None if params.repeat_last_n == -1 else params.repeat_last_n
        self._bias = _forbidding(params.logit_bias, params.suppress_tokens)
        self._early_bias = _forbidding(self._bias, stop_token_ids)
        self._first_bans, self._bans = params.begin_suppress_tokens, Bans(params, source or prompt)
        self.has_bans = bool(self._bans)
        self._settings = SamplingSettings(
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            noise_key=_noise_key(seed, prompt, sample_index, encoder_key) if params.temperature else 0,
            num_top_logprobs=params.top_logprobs,
            processed_logprobs=params.logprobs_mode == "processed",
        )
        self._draft_settings = replace(self._settings, num_top_logprobs=0, processed_logprobs=False)

    def for_next_token(
        self, row: int, history: Sequence[int], draft: Sequence[int] = (), *, for_draft: bool = False
    ) -> SamplingMetadata:
        """How to sample the token that follows `history`, which starts with the prompt, and then `draft`.

        A draft model gets the same noise as the target, which is why the two agree as often as they do.
        """
        index = len(history) + len(draft) - self._num_prompt_tokens
        if draft:  # the copy takes time in proportion to the context
            history = [*history, *draft] if self.has_bans or self._settings.has_penalties else ()
        bias = self._early_bias if index < self._min_tokens else self._bias
        if not index:
            bias = _forbidding(bias, self._first_bans)
        if self.has_bans:
            bias = _forbidding(bias, list(self._bans.after(history)))
        bias = self._forced.get(index, bias)
        if self._penalty_window is not None:
            history = history[max(len(history) - self._penalty_window, 0) :]
        return SamplingMetadata(row, self._draft_settings if for_draft else self._settings, index, history, bias)

    def for_scoring(self, row: int, token_id: int | None) -> SamplingMetadata:
        """With no token, the likeliest is scored."""
        return SamplingMetadata(
            row, SamplingSettings(num_top_logprobs=self._settings.num_top_logprobs), scored_token=token_id
        )


def _forbidding(bias: Mapping[int, float] | None, token_ids: Collection[int]) -> Mapping[int, float] | None:
    return {**(bias or {}), **dict.fromkeys(token_ids, -math.inf)} if token_ids else bias


def _noise_key(seed: int, prompt: Sequence[int], sample_index: int, encoder_key: bytes) -> int:
    """Without the prompt and its encoder input in the key, one seed over many prompts would correlate their samples."""
    digest = hashlib.sha256(f"{seed} {sample_index} {list(prompt)}".encode() + encoder_key).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
