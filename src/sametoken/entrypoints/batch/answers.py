"""Runs tasks on an engine, and gives their results in order."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

from ...engine.client import Collector
from ...engine.output_processor import to_completion
from ...engine.request import EngineRequest, RequestOutput
from ...errors import ArgumentError, CacheError, SametokenError
from ...runtime.text import TextEngine
from ..openai import ENDPOINTS
from ..openai.errors import ApiError
from ..openai.handler import RequestHandler
from ..openai.protocol import validate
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
    pending, outputs = deque[tuple[Item, RequestHandler | None]](), dict[EngineRequest, RequestOutput]()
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


def handler_for(engine: TextEngine, task: Task) -> RequestHandler:
    """It checks the task and holds its requests. Making one runs nothing, so the engine may be closed."""
    body_type, handler_type = ENDPOINTS[task.path]
    body = validate(body_type, _body(engine, task))
    handler: RequestHandler = handler_type(engine, body, may_shorten=not task.is_openai)
    return handler


def response_fields(task: Task, handler: RequestHandler, fingerprint: str) -> dict[str, Any]:
    """Those of an OpenAI response that are no part of the completion."""
    fields = {"id": f"{handler.id_prefix}-{task.key()}", "object": handler.whole_kind, "created": 0}
    return fields | {"model": handler.body.model or "", "system_fingerprint": fingerprint}


def _requests_of(handler: RequestHandler | None) -> list[EngineRequest]:
    return handler.requests if handler else []


def _start(engine: TextEngine, item: Item) -> tuple[Item, RequestHandler | None]:
    try:
        return item, item.task and handler_for(engine, item.task)
    except CacheError as error:
        raise _stop(item, error) from None
    except ArgumentError as error:
        return item._replace(record=item.record | failure(item.line, error)), None


def _body(engine: TextEngine, task: Task) -> dict[str, Any]:
    """In a raw prompt, the template's control tokens count, and the row's values stay text."""
    if not task.pieces or engine.config.allow_special_tokens:
        return task.body
    escaper = engine.text.escaper()
    text = "".join(escaper.escape(piece) if index % 2 else piece for index, piece in enumerate(task.pieces))
    if text == task.body["prompt"]:
        return task.body
    return task.body | {"prompt": escaper.encode(text, add_special_tokens=True)}


def _record(
    engine: TextEngine, item: Item, handler: RequestHandler | None, outputs: list[RequestOutput]
) -> dict[str, Any]:
    if not handler or not item.task:
        return item.record
    try:
        choices = handler.choices(outputs)
    except ApiError as error:
        if next(output.error_kind for output in outputs if output.error) != "request":
            raise _stop(item, error) from None
        return item.record | failure(item.line, error)
    seed, usage = handler.seed if item.task.is_sampled else None, handler.usage(with_cache=False)
    error_field = cut_off_error(item.line, item.task, handler, outputs)
    if item.task.is_openai:
        body = response_fields(item.task, handler, engine.fingerprint) | {"seed": seed}
        body |= {"choices": choices, "usage": usage, **handler.whole_fields(outputs)}
        return item.record | {"response": {"status_code": 200, "body": body}, "error": error_field}
    completions = [_completion(output, choice) for output, choice in zip(outputs, choices, strict=True)]
    several = {"choices": completions} if len(completions) > 1 else {}
    return item.record | completions[0] | several | {"seed": seed, "usage": usage, "error": error_field}


def _stop(item: Item, error: Exception) -> SametokenError:
    """For what another machine would have answered, which must not become the row's record."""
    return SametokenError(f"line {item.line}: {error}. Run the command again to resume" if item.line else str(error))


def _completion(output: RequestOutput, choice: dict[str, Any]) -> dict[str, Any]:
    message, completion = choice.get("message", {}), to_completion(output)
    return {
        "text": choice["text"] if "text" in choice else message["content"] or "",
        **{name: message[name] for name in ("reasoning_content", "tool_calls") if name in message},
        "finish_reason": choice["finish_reason"],
        "token_ids": completion.token_ids,
        "logprobs": completion.logprobs,
        **({"top_logprobs": completion.top_logprobs} if completion.top_logprobs else {}),
    }
