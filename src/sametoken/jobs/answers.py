"""Runs tasks on an engine, and gives their results in order."""

from collections import deque
from collections.abc import Generator, Iterable
from queue import SimpleQueue
from typing import Any, NamedTuple

from ..engine.request import Request
from ..errors import ArgumentError, CacheError, SametokenError
from ..llm import LLM
from ..protocol.bodies import validate
from ..protocol.endpoints import ENDPOINTS
from ..protocol.errors import ApiError
from ..protocol.exchange import Exchange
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


def answer(llm: LLM, items: Iterable[Item]) -> Generator[dict[str, Any], None, None]:
    """The queue is kept just full enough that the batch never runs dry."""
    pending, finished, running = deque[tuple[Item, Exchange | None]](), SimpleQueue[Request](), set[Request]()
    unstarted, max_running = iter(items), 2 * llm._setup.options.max_num_seqs

    def listen(request: Request) -> None:
        if request.finish_reason:
            finished.put(request)

    try:
        while True:
            while not finished.empty():
                running.remove(finished.get())
            if pending and running.isdisjoint(pending[0][1].requests if pending[0][1] else ()):
                yield _record(llm, *pending.popleft())
            elif len(running) < max_running and len(pending) < _MAX_UNWRITTEN and (item := next(unstarted, None)):
                pending.append(_start(llm, item))
                if exchange := pending[-1][1]:
                    for request in exchange.requests:
                        request.listener = listen
                    running.update(exchange.requests)
                    llm._engine.submit(exchange.requests)
            elif running:
                running.remove(finished.get())
            else:
                return
    finally:
        llm._engine.cancel(list(running))


def _start(llm: LLM, item: Item) -> tuple[Item, Exchange | None]:
    if not (task := item.task):
        return item, None
    body_type, exchange_type = ENDPOINTS[task.path]
    try:
        return item, exchange_type(llm, validate(body_type, task.body), may_shorten=not task.is_openai)
    except CacheError as error:
        raise _stop(item, error) from None
    except ArgumentError as error:
        return item._replace(record=item.record | failure(item.line, error)), None


def _record(llm: LLM, item: Item, exchange: Exchange | None) -> dict[str, Any]:
    if not exchange or not item.task:
        return item.record
    try:
        choices = exchange.choices()
    except ApiError as error:
        if error.status >= 500 or any(str(error) == each.order.overflow for each in exchange.requests):
            raise _stop(item, error) from None
        return item.record | failure(item.line, error)
    seed, usage = exchange.seed if item.task.is_sampled else None, exchange.usage(with_cache=False)
    if item.task.is_openai:
        body = {"id": f"{exchange.id_prefix}-{item.task.key()}", "object": exchange.whole_kind, "created": 0}
        body |= {"model": exchange.body.model or "", "system_fingerprint": llm.fingerprint, "seed": seed}
        body |= {"choices": choices, "usage": usage}
        return item.record | {"response": {"status_code": 200, "body": body}, "error": None}
    completions = [_completion(request, choice) for request, choice in zip(exchange.requests, choices, strict=True)]
    several = {"choices": completions} if len(completions) > 1 else {}
    return item.record | completions[0] | several | {"seed": seed, "usage": usage, "error": None}


def _stop(item: Item, error: Exception) -> SametokenError:
    """For what another machine would have answered, which must not become the row's record."""
    return SametokenError(f"line {item.line}: {error}. Run the command again to resume" if item.line else str(error))


def _completion(request: Request, choice: dict[str, Any]) -> dict[str, Any]:
    message, tops = choice.get("message", {}), request.top_logprobs(request.picks)
    return {
        "text": choice["text"] if "text" in choice else message["content"] or "",
        **{name: message[name] for name in ("reasoning_content", "tool_calls") if name in message},
        "finish_reason": choice["finish_reason"],
        "token_ids": [pick.token_id for pick in request.picks],
        "logprobs": [pick.logprob for pick in request.picks],
        **({"top_logprobs": tops} if tops else {}),
    }
