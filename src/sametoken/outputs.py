"""What a caller gets back. Two results are `==` when everything that the guarantee covers is."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "error"]
NoticeReason: TypeAlias = Literal["no_text", "language", "context"]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """How a request was computed. Unlike its tokens, these depend on everything else that the engine was doing.

    Attributes:
        cached_tokens: Prompt tokens that came from the prefix cache.
        drafted: Proposed tokens that the model checked.
        accepted: Those of them that are in the output.
        preemptions: How often the request gave up its cache and had to recompute it.
        first_token_seconds: From submission to the first token.
        total_seconds: From submission to the end.
    """

    cached_tokens: int
    drafted: int
    accepted: int
    preemptions: int
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model made.

    Attributes:
        id: A digest of the prompt and the call. The message with its result gives it as `tool_call_id`.
        arguments: A JSON object, as text.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One generated continuation.

    Attributes:
        text: The output without special tokens, a final stop token, or anything from a stop string on.
        content: A chat's answer, without its `reasoning` and its `tool_calls`. After a plain prompt it is `text`.
        stop_string: The one of `stop` that ended the output, if any did.
        token_ids: Every generated token, a final stop token included.
        logprobs: One for each token.
        top_logprobs: For each token, the likeliest ids and their log-probabilities, best first. Empty unless asked for.
        prompt_token_ids: The prompt without padding.
        finish_reason: "stop", "length" (`max_tokens` or the end of the context) or "error".
        error: What went wrong, when the reason is "error".
        seed: The seed that reproduces this sample. `==` leaves it out, since a greedy request draws one too.
        beam_score: What a beam search ranked it by: transformers' `sequences_scores`.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    error: str | None
    beam_score: float | None = None
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None
    seed: int = field(compare=False)
    stats: Stats = field(compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to append to the conversation for the next `chat`."""
        calls = [
            {"function": {"name": call.name, "arguments": json.loads(call.arguments or "{}")}, "id": call.id}
            | {"type": "function"}
            for call in self.tool_calls
        ]
        others = {"tool_calls": calls, "reasoning_content": self.reasoning}
        return {"role": "assistant", "content": self.content} | {key: each for key, each in others.items() if each}


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What a stream adds to one completion. How the output is cut into deltas varies; their concatenation does not.

    Attributes:
        index: Which of the `n` completions this belongs to.
        text: May lag behind the tokens, by half a character or the start of a stop string.
        content: What it adds to the completion's, as do `reasoning` and `tool_calls`. A call comes whole.
        completion: Set in the last delta of each completion.
    """

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    completion: Completion | None
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Score:
    """The model's log-probabilities for given tokens.

    Attributes:
        prompt_token_ids: The context: the prompt, or its first token when no continuation was given.
        token_ids: The tokens that were scored.
        logprobs: One for each of them.
        top_logprobs: As in `Completion`.
        is_greedy: Whether greedy decoding would have produced every one of them.
        error: What went wrong, if anything did. The log-probabilities from there on are NaN.
    """

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    is_greedy: bool
    error: str | None
    stats: Stats = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class Word:
    """A word of a segment, with its punctuation.

    Attributes:
        word: With the space before it, so that a segment's words join up to its text.
        start: In seconds from the start of the recording, as `end` is.
        probability: The mean of its tokens'.
    """

    word: str
    start: float
    end: float
    probability: float


@dataclass(frozen=True, kw_only=True)
class Notice:
    """A stretch of a recording that is probably speech, and got no text or perhaps the wrong one.

    Attributes:
        start: In seconds from the start of the recording, as `end` is.
        message: The reason as a sentence.
    """

    start: float
    end: float
    reason: NoticeReason
    message: str


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A stretch of a transcript. From `temperature` on, all but `words` describe the whole window that it came from.

    Attributes:
        start: In seconds from the start of the recording, as `end` is.
        token_ids: Its share of the transcript's.
        temperature: Above 0 if the window needed a fallback.
        avg_logprob: The mean over the window's output, the end token included.
        no_speech_logprob: The model's log-probability that the window holds no speech.
        words: None unless `word_timestamps` was set.
        language: The code of the language that the window was taken to be in.
        window_start: In seconds from the start of the recording.
    """

    start: float
    end: float
    text: str
    token_ids: list[int]
    temperature: float
    avg_logprob: float
    no_speech_logprob: float
    words: list[Word] | None = None
    language: str | None = None
    window_start: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """What was said in one recording.

    Attributes:
        language: The code of the first segment's language. None if it was to be detected and there is no speech.
        duration: Of the recording, in seconds.
        token_ids: The segments' tokens, without prompts or end tokens. Timestamps count from their window's start.
        logprobs: The model's own, one for each token.
        error: What went wrong, if the transcript ends before the recording does.
        stats: Summed over the windows. The first token's time is that of the first segment.
        notices: Where speech may have been lost.
    """

    text: str
    language: str | None
    duration: float
    segments: list[Segment]
    token_ids: list[int]
    logprobs: list[float]
    error: str | None
    stats: Stats = field(compare=False)
    notices: tuple[Notice, ...] = ()
