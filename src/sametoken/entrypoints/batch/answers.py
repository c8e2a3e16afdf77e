"""Runs tasks on an engine, and gives their results in order."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ...engine.client import Collector
from ...engine.request import EngineRequest
from ...engine.request_output import RequestOutput
from ...errors import ArgumentError, CacheError, SametokenError
from ...runtime.text import TextEngine
from ...text.chat_request import ChatDelta
from ..protocols.errors import ApiError
from ..protocols.openai.chat import call_json
from ..protocols.openai.choices import ChoicesHandler
from .cut_off import cut_off_error
from .tasks import Task

_MAX_UNWRITTEN = 2048  # rows behind one that is slow


class Item(NamedTuple):
    """A record so far, and the task that completes it, if one is needed."""

    record: dict[str, Any]
    line: int
    task: Task | None


def failure(line: int, error: ArgumentError | str) -> dict[str, Any]:
    code = ApiError.of(error).code if isinstance(error, ArgumentError) else None
    return {"error": {"line": line, "message": str(error), "code": code or "invalid_request"}}


def answer(engine: TextEngine, items: Iterable[Item]) -> Generator[dict[str, Any], None, None]:
    """The queue is kept just full enough that the batch never runs dry."""
    pending, outputs = deque[tuple[Item, ChoicesHandler | None]](), dict[EngineRequest, RequestOutput]()
    unstarted, max_running = iter(items), 2 * engine.config.max_num_seqs
    with Collector(engine.client) as collector:
        while True:
            has_room = collector.num_unfinished < max_running and len(pending) < _MAX_UNWRITTEN
            if pending and all(request in outputs for request in _requests_of(pending[0][1])):
                item, handler = pending.popleft()
                yield _record(engine, item, handler, [outputs.pop(request) for request in _requests_of(handler)])
            elif has_room and not collector.has_outputs and (following := next(unstarted, None)):
                pending.append(_start(engine, following))
                collector.add(_requests_of(pending[-1][1]))
            elif collector.num_unfinished:
                outputs |= {output.request: output for output in collector.get()}
            else:
                return


def handler_for(engine: TextEngine, task: Task) -> ChoicesHandler:
    """It checks the task and holds its requests. Making one runs nothing, so the engine may be closed."""
    handler = replace(task, body=_body(engine, task)).handler(engine, may_shorten=not task.is_openai)
    assert isinstance(handler, ChoicesHandler)
    return handler


def response_fields(task: Task, handler: ChoicesHandler, fingerprint: str) -> dict[str, Any]:
    """Those of an OpenAI response that are no part of the completion."""
    fields = {"id": f"{handler.id_prefix}-{task.key()}", "object": handler.whole_kind, "created": 0}
    return fields | {"model": handler.request.model or "", "system_fingerprint": fingerprint}


def _requests_of(handler: ChoicesHandler | None) -> list[EngineRequest]:
    return handler.requests if handler else []


def _start(engine: TextEngine, item: Item) -> tuple[Item, ChoicesHandler | None]:
    try:
        return item, handler_for(engine, item.task) if item.task else None
    except CacheError as error:
        raise _stop(item, error) from None
    except ArgumentError as error:
        return item._replace(record=item.record | failure(item.line, error)), None


def _body(engine: TextEngine, task: Task) -> Any:
    """In a raw prompt, the template's control tokens count, and the row's values stay text."""
    if not task.pieces or engine.config.allow_special_tokens:
        return task.body
    escaper = engine.text.escaper()
    text = "".join(escaper.escape(piece) if index % 2 else piece for index, piece in enumerate(task.pieces))
    if text == task.body["prompt"]:
        return task.body
    return task.body | {"prompt": escaper.encode(text, add_special_tokens=True)}


def _record(
    engine: TextEngine, item: Item, handler: ChoicesHandler | None, outputs: list[RequestOutput]
) -> dict[str, Any]:
    if not handler or not item.task:
        return item.record
    try:
        is_openai = item.task.is_openai
        choices = handler.choices(outputs) if is_openai else [_completion(each, handler.read(each)) for each in outputs]
    except ApiError as error:
        if next(output.error_kind for output in outputs if output.error) != "request":
            raise _stop(item, error) from None
        return item.record | failure(item.line, error)
    seed, usage = handler.seed if item.task.is_sampled else None, handler.usage(with_cache=False)
    error_field = cut_off_error(item.line, item.task, outputs)
    if is_openai:
        body = response_fields(item.task, handler, engine.fingerprint) | {"seed": seed}
        body |= {"choices": choices, "usage": usage, **handler.whole_fields(outputs)}
        return item.record | {"response": {"status_code": 200, "body": body}, "error": error_field}
    several = {"choices": choices} if len(choices) > 1 else {}
    return item.record | choices[0] | several | {"seed": seed, "usage": usage, "error": error_field}


def _stop(item: Item, error: Exception) -> SametokenError:
    """For what another machine would have answered, which must not become the row's record."""
    return SametokenError(f"line {item.line}: {error}. Run the command again to resume" if item.line else str(error))


def _completion(output: RequestOutput, reply: ChatDelta) -> dict[str, Any]:
    parsed = {"reasoning_content": reply.reasoning, "tool_calls": list(map(call_json, reply.tool_calls))}
    tops = [dict(token.top_logprobs) for token in output.tokens] if output.request.params.top_logprobs else []
    return {
        "text": reply.content,
        **{name: value for name, value in parsed.items() if value},
        "finish_reason": reply.finish_reason,
        "token_ids": output.token_ids,
        "logprobs": [token.logprob for token in output.tokens],
        **({"top_logprobs": tops} if tops else {}),
    }
