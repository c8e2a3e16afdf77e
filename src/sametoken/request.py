"""What a caller asks for."""

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import checks
from .errors import ArgumentError


@dataclass(frozen=True)
class Prompt:
    """Token ids as they come out of a padded batch. Lists, NumPy arrays and tensors are all accepted.

    Attributes:
        token_ids: One row of ids.
        attention_mask: 1 for a token and 0 for padding, which may be anywhere. Padding is dropped, with its id and
            its position, before anything else looks at the prompt.
        position_ids: A position for each token, in place of 0, 1, 2, ... Generation continues from the last one.
            Positions only feed the position encoding: each token still attends to all that come before it.
    """

    token_ids: Sequence[int]
    attention_mask: Sequence[int] | None = None
    position_ids: Sequence[int] | None = None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. The default is greedy decoding.

    Logits go through the bias, the penalties, `min_tokens`, the temperature, top-k, top-p and min-p, in that order.

    Attributes:
        max_tokens: The most tokens to generate; None allows the rest of the context.
        temperature: 0 takes the likeliest token.
        top_k: Keep this many of the likeliest tokens; 0 keeps all.
        top_p: Keep the fewest likeliest tokens whose probabilities reach this sum.
        min_p: Keep tokens that are at least this share as likely as the likeliest.
        seed: With the prompt, it decides the sample. None draws one, which the completion reports.
        n: The number of independent completions of each prompt.
        repetition_penalty: Divides the positive logits and multiplies the negative ones of tokens that are in the
            prompt or the output.
        presence_penalty: Subtracted from the logits of tokens that are in the output.
        frequency_penalty: The same, once for each time that they are there.
        logit_bias: Amounts to add, by token id. `-math.inf` forbids a token.
        min_tokens: Stop tokens are forbidden, and stop strings are passed over, until the output is this long.
        stop: Strings that end the output. The text stops before them.
        stop_token_ids: Tokens that end the output, besides the model's end tokens.
        ignore_eos: Go on past the model's end tokens.
        top_logprobs: How many of the likeliest tokens to report at each step.
        logprobs_mode: "raw" reports the model's own log-probabilities; "processed" reports those that the token was
            sampled from. At temperature 0 these include the bias, the penalties and `min_tokens` only.
        json_schema: The output is JSON that fits this schema, unless `max_tokens` cuts it short. A dict, its JSON
            text, or a Pydantic model.
    """

    max_tokens: int | None = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    logprobs_mode: Literal["raw", "processed"] = "raw"
    json_schema: Any = None

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": checks.optional_integer("max_tokens", self.max_tokens, 1),
            "temperature": checks.number("temperature", self.temperature, 0),
            "top_k": checks.integer("top_k", self.top_k, 0),
            "top_p": checks.number("top_p", self.top_p, 0, 1, above_lowest=True),
            "min_p": checks.number("min_p", self.min_p, 0, 1),
            "seed": None if self.seed is None else checks.integer("seed", self.seed, -(2**63), 2**64 - 1),
            "n": checks.integer("n", self.n, 1),
            "repetition_penalty": checks.number("repetition_penalty", self.repetition_penalty, 0, above_lowest=True),
            "presence_penalty": checks.number("presence_penalty", self.presence_penalty),
            "frequency_penalty": checks.number("frequency_penalty", self.frequency_penalty),
            "logit_bias": None if self.logit_bias is None else _checked_bias(self.logit_bias),
            "min_tokens": checks.integer("min_tokens", self.min_tokens, 0),
            "stop": _checked_stop(self.stop),
            "stop_token_ids": tuple(checks.integers("stop_token_ids", _ordered(self.stop_token_ids))),
            "ignore_eos": checks.flag("ignore_eos", self.ignore_eos),
            "top_logprobs": checks.integer("top_logprobs", self.top_logprobs, 0),
            "logprobs_mode": checks.one_of("logprobs_mode", self.logprobs_mode, ("raw", "processed")),
            "json_schema": None if self.json_schema is None else _checked_schema(self.json_schema),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ArgumentError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")


def _ordered(values: Any) -> Any:
    """A set will do where order does not matter."""
    return list(values) if isinstance(values, set | frozenset) else values


def _checked_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise ArgumentError(f"logit_bias must map token ids to numbers, not {checks.describe(bias)}")
    return {
        checks.integer("each key of logit_bias", token): (
            -math.inf
            if isinstance(amount, numbers.Real) and amount == -math.inf
            else checks.number(f"logit_bias[{token}]", amount)
        )
        for token, amount in bias.items()
    }


def _checked_schema(schema: Any) -> dict[str, Any]:
    """A copy."""
    try:
        given = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        copy = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"json_schema is not valid JSON: {error}") from None
    if not isinstance(copy, dict):
        raise ArgumentError(f"json_schema must be an object, not {checks.describe(copy)}")
    return copy


def _checked_stop(stop: Any) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(checks.items("stop", _ordered(stop)))
    for string in strings:
        if not isinstance(string, str) or not string:
            raise ArgumentError(f"each of stop must be a string that is not empty, not {checks.describe(string)}")
    return strings
