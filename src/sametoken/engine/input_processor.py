"""The only maker of requests. Whatever passes here is within every limit of the model and the cache."""

import bisect
import secrets
from collections.abc import Iterable

from ..errors import ArgumentError, CacheError, ContextError
from ..inputs import ResolvedParams, SamplingParams
from ..sampling.beam_search import BeamRules
from ..sampling.logits_processor import LogitsProcessor
from ..utils import checks
from .cache_limits import CacheLimits
from .encoder_input import EncoderInput, SourceText
from .prompts import TokenizedPrompt
from .request import Beams, EngineRequest

_SEED_BITS = 53  # a drawn seed survives JSON


def draw_seed() -> int:
    return secrets.randbits(_SEED_BITS)


class InputProcessor:
    """Makes requests that have tokens and no text. Any thread may use it."""

    def __init__(self, vocab_size: int, num_positions: int, context_length: int, cache: CacheLimits) -> None:
        self.vocab_size, self.context_length = vocab_size, context_length
        self._num_positions, self._cache = num_positions, cache

    def token_request(
        self,
        prompt: TokenizedPrompt,
        params: SamplingParams,
        *,
        stop_token_ids: Iterable[int] = (),
        sample_index: int = 0,
        encoder_input: EncoderInput | None = None,
        logits_processor: LogitsProcessor | None = None,
        beam_rules: BeamRules | None = None,
        may_overflow: bool = False,
    ) -> EngineRequest:
        """One sample, with no text. It stops at `stop_token_ids` and those of `params`, and at no other end token."""
        params = ResolvedParams.of(params)
        self._check_prompt(prompt)
        for name in ("stop_token_ids", "logit_bias", "suppress_tokens", "begin_suppress_tokens"):
            self.check_ids(getattr(params, name) or (), f"in {name}, the id")
        self.check_ids((token for word in params.bad_words_ids for token in word), "in bad_words_ids, the id")
        room = self.room_after(prompt)
        if params.min_tokens > room:
            raise ArgumentError(f"min_tokens is {params.min_tokens}, but the context has room for {room} more")
        max_new_tokens, overflow_error = min(room, params.max_tokens or room), None
        length, encoder_length = len(prompt.token_ids), encoder_input.length if encoder_input else 0
        cache_room = self._cache_room(params, length, max_new_tokens, encoder_length)
        # With early_stopping="never" the limit decides the search, even one that does not reach it.
        if may_overflow and 0 < cache_room < max_new_tokens and params.early_stopping != "never":
            cache_tokens = self._cache.max_tokens(encoder_length)
            overflow_error = f"the output outgrew the whole cache of {cache_tokens} tokens. Raise cache_tokens"
            max_new_tokens = cache_room
        if params.num_beams > 1 and cache_room < max_new_tokens:
            raise CacheError(
                f"its {params.num_beams} beams of up to {max_new_tokens} tokens could outgrow the whole cache."
                " Raise cache_tokens, or lower num_beams or max_tokens"
            )
        self._check_cache(length, max_new_tokens, encoder_input)
        return EngineRequest(
            token_ids=prompt.token_ids,
            positions=prompt.positions,
            params=params,
            max_new_tokens=max_new_tokens,
            overflow_error=overflow_error,
            seed=draw_seed() if params.seed is None else params.seed,
            sample_index=sample_index,
            stop_token_ids=frozenset((*params.stop_token_ids, *stop_token_ids)),
            encoder_input=encoder_input,
            logits_processor=logits_processor,
            beams=Beams(beam_rules) if params.num_beams > 1 else None,
        )

    def scoring_request(
        self,
        prompt: TokenizedPrompt,
        continuation: list[int] | None,
        params: SamplingParams,
        encoder_input: EncoderInput | None = None,
    ) -> EngineRequest:
        """With no continuation, the prompt is scored from its second token on."""
        num_scored = len(prompt.token_ids) - 1 if continuation is None else len(continuation)
        if continuation:
            positions = prompt.positions
            if positions:
                positions = [*positions, *range(positions[-1] + 1, positions[-1] + 1 + len(continuation))]
            prompt = TokenizedPrompt(prompt.token_ids + continuation, positions)
        self._check_prompt(prompt)
        self._check_cache(len(prompt.token_ids), 0, encoder_input)
        return EngineRequest(
            token_ids=prompt.token_ids,
            positions=prompt.positions,
            params=ResolvedParams.of(params),
            max_new_tokens=0,
            num_scored=num_scored,
            encoder_input=encoder_input,
        )

    def source_text(self, prompt: TokenizedPrompt) -> SourceText:
        if (length := len(prompt.token_ids)) > self.context_length:
            raise ContextError(f"it has {length} tokens, and the encoder reads at most {self.context_length}")
        if prompt.positions:
            raise ArgumentError("position_ids are not supported for an encoder's input")
        self.check_ids(prompt.token_ids)
        return SourceText(prompt.token_ids)

    def room_after(self, prompt: TokenizedPrompt) -> int:
        """How many tokens can follow the prompt. It is refused if none can."""
        self._check_length(prompt)
        room = self.context_length - len(prompt.token_ids)
        if not room:
            raise ContextError(f"its {len(prompt.token_ids)} tokens fill the context and leave no room for output")
        if prompt.positions:
            room = min(room, self._num_positions - 1 - prompt.positions[-1])
            if not room:
                raise ArgumentError(
                    f"it ends at the model's last position, {prompt.positions[-1]}, so nothing can follow"
                )
        return room

    def check_ids(self, token_ids: Iterable[int], what: str = "the token id") -> None:
        checks.within(what, token_ids, self.vocab_size, "the model has ids")

    def _cache_room(self, params: ResolvedParams, length: int, wanted: int, encoder_length: int) -> int:
        """How many of the `wanted` new tokens the cache is sure to hold, after a prompt of this length."""

        def overflows(count: int) -> bool:
            return not self._cache.holds_beams(params.num_beams, length, count, encoder_length)

        if params.num_beams > 1:
            return bisect.bisect(range(1, wanted + 1), False, key=overflows)
        return min(wanted, self._cache.max_tokens(encoder_length) + 1 - length)

    def _check_prompt(self, prompt: TokenizedPrompt) -> None:
        self._check_length(prompt)
        self.check_ids(prompt.token_ids)

    def _check_length(self, prompt: TokenizedPrompt) -> None:
        if len(prompt.token_ids) > self.context_length:
            raise ContextError(f"it has {len(prompt.token_ids)} tokens, and the context holds {self.context_length}")
        checks.within("the position", prompt.positions or (), self._num_positions, "the model has positions")

    def _check_cache(self, num_prompt_tokens: int, max_new_tokens: int, encoder_input: EncoderInput | None) -> None:
        encoder_length = encoder_input.length if encoder_input else 0
        num_computed = num_prompt_tokens + max_new_tokens - 1  # the last token is never computed
        if num_computed > self._cache.max_tokens(encoder_length):
            raise CacheError(
                f"its {encoder_length + num_prompt_tokens} tokens and up to {max_new_tokens} more could outgrow"
                f" the whole cache of {self._cache.max_tokens()}. Raise cache_tokens or lower max_tokens"
            )
