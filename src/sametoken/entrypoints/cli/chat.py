"""`sametoken chat`."""

import contextlib
import datetime
import sys
from typing import Annotated

import typer

from ...errors import ArgumentError
from ...inputs import SamplingParams
from ...runtime.text import TextEngine
from ...text.chat_request import ChatRequest
from ..conversation import History
from .flags import EngineFlags, ModelArgument, SamplingFlags, SystemFlag, text_or_file, with_flag_groups


@with_flag_groups
def chat(
    model: ModelArgument,
    *,
    system: SystemFlag = None,
    today: Annotated[str | None, typer.Option(help="The date that a template states, if not today's.")] = None,
    engine_flags: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, /reset forgets the history, and /exit or Ctrl-D leaves."""
    params, system = sampling.params(), system and text_or_file(system)
    if params.n != 1:
        raise ArgumentError("a conversation has one history, so n must be 1")
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
    with engine_flags.load(model) as engine:
        if not engine.text.has_chat_template:
            raise ArgumentError(
                f"{model} has no chat template. Use an instruction-tuned model, or `sametoken generate`"
            )
        if is_interactive:
            _note("Ctrl-C stops a reply, /reset forgets the history, and /exit or Ctrl-D leaves.")
        variables = {"today": today or datetime.date.today().isoformat()}
        if _changes_prompt(engine, system, variables):
            _note(f"[today is {variables['today']}. --today gives the model another date.]")
        history = History(engine, system, variables)
        while (line := _read_line(">>> " if is_interactive else "")) != "/exit":
            if line == "/reset":
                history = History(engine, system, variables)
            elif line:
                _reply(history, line, params)


def _changes_prompt(engine: TextEngine, system: str | None, variables: dict[str, str]) -> bool:
    messages = [*([] if system is None else [{"role": "system", "content": system}]), {"role": "user", "content": "?"}]
    dated = engine.render_chat(ChatRequest(messages, chat_template_kwargs=variables))
    return dated.text != engine.render_chat(ChatRequest(messages)).text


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


def _reply(history: History, line: str, params: SamplingParams) -> None:
    try:
        with contextlib.closing(history.stream_chat(line, params, keep_partial=True)) as deltas:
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
            _note("[the context is full. /reset starts afresh.]" if history.is_full else "[stopped at --max-tokens]")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
