"""`sametoken chat`."""

import contextlib
import sys
from typing import Annotated

import typer

from ..conversation import Conversation
from ..errors import ArgumentError
from ..request import SamplingParams
from .flags import EngineFlags, ModelArgument, SamplingFlags, with_flag_groups

_MAX_TOKENS = 1024


@with_flag_groups
def chat(
    model: ModelArgument,
    *,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    engine: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, /reset forgets the history, and /exit or Ctrl-D leaves."""
    params = sampling.params(max_tokens=max(_MAX_TOKENS, sampling.min_tokens))
    if params.n != 1:
        raise ArgumentError("a conversation has one history, so n must be 1")
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
    with engine.load(model) as llm:
        if "default" not in llm._language.templates.sources:
            raise ArgumentError(
                f"{model} has no chat template. Use an instruction-tuned model, or `sametoken generate`"
            )
        if is_interactive:
            _note("Ctrl-C stops a reply, /reset forgets the history, and /exit or Ctrl-D leaves.")
        conversation = llm.conversation(system=system)
        while (line := _read_line(">>> " if is_interactive else "")) != "/exit":
            if line == "/reset":
                conversation = llm.conversation(system=system)
            elif line:
                _reply(conversation, line, params)


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).removeprefix("\ufeff").strip()
    except KeyboardInterrupt:
        _note("\n/exit or Ctrl-D leaves.")
        return ""
    except UnicodeDecodeError:
        raise ArgumentError("standard input is not valid Unicode. Save it as UTF-8") from None
    except EOFError:
        return "/exit"


def _reply(conversation: Conversation, line: str, params: SamplingParams) -> None:
    try:
        with contextlib.closing(conversation._stream_chat(line, params, keep_partial=True)) as deltas:
            for delta in deltas:
                print(delta.text, end="\n" if delta.completion else "", flush=True)
    except KeyboardInterrupt:
        print(flush=True)
        _note("[stopped]")
    except ArgumentError as error:
        _note(f"[{error}. The message was not added, and the history is intact. /reset starts afresh.]")
    else:
        assert delta.completion
        if delta.completion.error:
            _note(f"[{delta.completion.error}. The history is as it was before this message.]")
        elif delta.completion.finish_reason == "length":
            is_full = len(delta.completion.token_ids) != params.max_tokens
            _note("[the context is full. /reset starts afresh.]" if is_full else "[stopped at --max-tokens]")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
