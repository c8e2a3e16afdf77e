"""Turns prompts into requests. Whatever passes here is within every limit of the model and the cache."""

import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .. import checks
from ..backends.interface import PAGE_SIZE, Capacity, pages_for
from ..engine.request import Order, Request
from ..errors import ArgumentError, CacheError, ContextError
from ..request import SamplingParams
from ..runtime.source import Source
from ..sampling.grammar import json_rule
from ..text.output import OutputText
from .language import Language
from .prompts import Unpadded
from .setup import Setup

_SEED_BITS = 53  # a drawn seed survives JSON


class Extras(NamedTuple):
    """What the server and jobs ask of a generation besides its parameters."""

    grammar: str | None = None
    shown: tuple[str, ...] = ()  # tokens that stay in the text even if they are special
    is_scored: bool = False  # whether the prompt's tokens get log-probabilities too
    may_outgrow: bool = False  # whether to admit it, and fail it later, if it could outgrow the cache


_NO_EXTRAS = Extras()


def draw_seed() -> int:
    return secrets.randbits(_SEED_BITS)


class Intake:
    def __init__(self, setup: Setup, capacity: Capacity) -> None:
        self._vocab_size = setup.target.architecture.vocab_size
        self._num_positions = setup.num_positions
        self._context_length = setup.context_length
        self._cache_tokens = max(capacity.num_pages - pages_for(capacity.source_length), 0) * PAGE_SIZE

    def generation(
        self, prompt: Unpadded, params: SamplingParams, language: Language, extras: Extras = _NO_EXTRAS
    ) -> list[Request]:
        """One request for each of the `n` completions."""
        # Special tokens are left out of the text, so a stop string that is one has to stop by id.
        special = (language.tokenizer.special_ids.get(stop, self._vocab_size) for stop in params.stop)
        stop_ids = {token for token in special if token < self._vocab_size}
        stop_ids |= set() if params.ignore_eos else language.end_ids
        order = self.order(prompt, params, stop_ids, may_outgrow=extras.may_outgrow)
        order = replace(order, num_scored=(len(prompt.token_ids) - 1) * extras.is_scored)
        grammar = extras.grammar if params.json_schema is None else f"start: {json_rule(params.json_schema)}"
        if grammar and (params.min_tokens or params.ignore_eos):
            raise ArgumentError(
                "a schema decides where the output ends, so min_tokens and ignore_eos cannot be honoured"
            )
        rules = language.grammars.compile(grammar, params.n) if grammar else [None] * params.n
        decode = language.tokenizer.decoder_showing(extras.shown)
        return [
            Request(replace(order, choice_number=number), OutputText(decode, prompt.token_ids, params.stop), each)
            for number, each in enumerate(rules)
        ]

    def order(
        self, prompt: Unpadded, params: SamplingParams, more_stop_ids: Iterable[int] = (), *, may_outgrow: bool = False
    ) -> Order:
        self._check_prompt(prompt)
        self.check_ids(params.stop_token_ids, "in stop_token_ids, the id")
        self.check_ids(params.logit_bias or (), "in logit_bias, the id")
        max_new_tokens, overflow = self._max_new_tokens(prompt, params), None
        if may_outgrow and max_new_tokens > (room := max(self._cache_tokens + 1 - len(prompt.token_ids), 1)):
            overflow = f"the output outgrew the whole cache of {self._cache_tokens} tokens. Raise cache_tokens"
            max_new_tokens = room
        self._check_cache(len(prompt.token_ids), max_new_tokens)
        return Order(
            token_ids=prompt.token_ids,
            positions=prompt.positions,
            params=params,
            max_new_tokens=max_new_tokens,
            overflow=overflow,
            seed=draw_seed() if params.seed is None else params.seed,
            stop_ids=frozenset((*params.stop_token_ids, *more_stop_ids)),
        )

    def scoring(
        self, prompt: Unpadded, continuation: list[int] | None, params: SamplingParams, source: Source | None = None
    ) -> Request:
        num_scored = len(prompt.token_ids) - 1 if continuation is None else len(continuation)
        if continuation:
            later = prompt.positions and [prompt.positions[-1] + 1 + i for i in range(len(continuation))]
            prompt = Unpadded(prompt.token_ids + continuation, prompt.positions and prompt.positions + (later or []))
        self._check_prompt(prompt)
        self._check_cache(len(prompt.token_ids), 0)
        order = Order(
            token_ids=prompt.token_ids,
            positions=prompt.positions,
            params=params,
            max_new_tokens=0,
            num_scored=num_scored,
            source=source,
        )
        return Request(order)

    def check_ids(self, token_ids: Iterable[int], what: str = "the token id") -> None:
        checks.within(what, token_ids, self._vocab_size, "the model has ids")

    def _check_prompt(self, prompt: Unpadded) -> None:
        if len(prompt.token_ids) > self._context_length:
            raise ContextError(f"it has {len(prompt.token_ids)} tokens, and the context holds {self._context_length}")
        self.check_ids(prompt.token_ids)
        checks.within("the position", prompt.positions or (), self._num_positions, "the model has positions")

    def _max_new_tokens(self, prompt: Unpadded, params: SamplingParams) -> int:
        room = self._context_length - len(prompt.token_ids)
        if not room:
            raise ContextError(f"its {len(prompt.token_ids)} tokens fill the context and leave no room for output")
        if prompt.positions:
            room = min(room, self._num_positions - 1 - prompt.positions[-1])
            if not room:
                raise ArgumentError(
                    f"it ends at the model's last position, {prompt.positions[-1]}, so nothing can follow"
                )
        if params.min_tokens > room:
            raise ArgumentError(f"min_tokens is {params.min_tokens}, but the context has room for {room} more")
        return min(room, params.max_tokens or room)

    def _check_cache(self, num_prompt_tokens: int, max_new_tokens: int) -> None:
        if num_prompt_tokens + max_new_tokens - 1 > self._cache_tokens:  # the last token is never computed
            raise CacheError(
                f"its {num_prompt_tokens} tokens and up to {max_new_tokens} more could outgrow the whole cache of"
                f" {self._cache_tokens}. Raise cache_tokens or lower max_tokens"
            )
