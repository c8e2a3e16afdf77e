"""Requests and results that sametoken 0.1 pickled. A missing field reads as its default, unless it is set here."""

import sys
from dataclasses import replace
from operator import attrgetter
from typing import Any

from .. import inputs, outputs

_compared_fields = attrgetter(
    "text", "token_ids", "logprobs", "top_logprobs", "prompt_token_ids", "finish_reason", "error", "beam_score"
)


def accept_old_pickles() -> None:
    """Teach `pickle` the first release's module names, and how to fill the fields that were added since."""
    sys.modules.update({"sametoken.request": inputs, "sametoken.results": outputs})
    inputs.SamplingParams.__setstate__ = _restore_params  # type: ignore[attr-defined]
    outputs.Completion.__setstate__ = _restore_completion  # type: ignore[attr-defined]
    outputs.Transcript.__setstate__ = _restore_transcript  # type: ignore[attr-defined]


def _restore_params(params: inputs.SamplingParams, state: dict[str, Any]) -> None:
    """Later fields are off. Left unset, they would take the checkpoint's values and change the results."""
    vars(params).update(inputs.NEUTRAL | state)


class _UnparsedCompletion(outputs.Completion):
    """sametoken 0.1 did not parse a reply or name its stop string, so `==` compares only what it did store."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, outputs.Completion):
            return NotImplemented
        return _compared_fields(self) == _compared_fields(other)


def _restore_completion(completion: outputs.Completion, state: dict[str, Any]) -> None:
    vars(completion).update({"content": state["text"]} | state)
    if "content" not in state:
        object.__setattr__(completion, "__class__", _UnparsedCompletion)


def _restore_transcript(transcript: outputs.Transcript, state: dict[str, Any]) -> None:
    """The first release took a whole recording to be in one language, and did not repeat it in each segment."""
    segments = [
        each if "language" in vars(each) else replace(each, language=state["language"]) for each in state["segments"]
    ]
    vars(transcript).update(state, segments=segments)
