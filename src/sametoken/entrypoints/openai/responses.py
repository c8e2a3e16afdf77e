"""`/v1/responses`: a chat's outputs as items and events. A whole response is the last event of its stream."""

import itertools
import uuid
from collections.abc import Iterator
from typing import Any

from ...engine.request import RequestOutput
from ...text.detokenizer import Detokenizer
from ...text.thinking import AnswerFinder
from .chat import ChatHandler
from .errors import ApiError
from .responses_protocol import ResponsesBody

Event = dict[str, Any]
_ECHOED = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "truncation")
_ECHOED_PARTS = ("reasoning", "text", "tool_choice", "tools")


class ResponseBuilder:
    """Its items are the reasoning, the message and the calls, in that order."""

    def __init__(self, body: ResponsesBody, chat: ChatHandler, heading: dict[str, Any]) -> None:
        self._chat, self._numbers = chat, itertools.count()
        echoed = body.model_dump(include={*_ECHOED, *_ECHOED_PARTS}, by_alias=True)
        (request,) = chat.requests
        echoed |= {name: getattr(request.params, name) for name in ("temperature", "top_p") if echoed[name] is None}
        fixed = {"id": _new_id("resp"), "object": "response", "store": False, "previous_response_id": None}
        unset: Event = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None, "output": []}
        self.response: dict[str, Any] = fixed | heading | echoed | unset
        self._open: dict[str, Any] | None = None
        self._texts, self._calls, self._logprobs, self._token_ids = list[str](), list[Any](), list[Any](), list[int]()
        self._finder = AnswerFinder(chat.reply_format.thinking)
        self._detokenizer, self._num_reasoning_tokens = request.decode and Detokenizer(request.decode, ()), 0

    def start(self) -> list[Event]:
        return [self._event(kind, response=self.response | {"output": []}) for kind in ("created", "in_progress")]

    def add(self, output: RequestOutput) -> Iterator[Event]:
        choice = self._chat.chunk(output)
        delta, logprobs = choice["delta"], (choice["logprobs"] or {}).get("content", [])
        self._calls += delta.get("tool_calls", ())
        self._logprobs += logprobs
        self._token_ids += output.token_ids
        self._count_reasoning(output.token_ids)
        if "reasoning_content" in delta:
            yield from self._extend("reasoning", delta["reasoning_content"])
        if "content" in delta:
            yield from self._extend("message", delta["content"])
        if output.finish_reason:
            yield from self._finish(output.finish_reason == "stop")

    def fail(self, error: ApiError) -> Event:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self.response)

    def _count_reasoning(self, token_ids: list[int]) -> None:
        """All that come before the answer."""
        for token_id in token_ids:
            if not self._detokenizer or self._finder.feed(self._detokenizer.add(token_id))[1]:
                self._detokenizer = None
                return
            self._num_reasoning_tokens += 1

    def _extend(self, kind: str, text: str) -> Iterator[Event]:
        if not self._open or self._open["type"] != kind:
            yield from self._close("completed")
            own = (
                {"id": _new_id("msg"), "role": "assistant"}
                if kind == "message"
                else {"id": _new_id("rs"), "summary": []}
            )
            self._open, self._num_sent = {"type": kind, **own, "status": "in_progress", "content": []}, 0
            yield self._item_event("added", self._open)
            yield self._part_event("content_part.added", part=self._part(""))
        self._texts.append(text)
        if kind == "reasoning":
            yield self._part_event("reasoning_text.delta", delta=text)
        elif text:
            yield self._part_event("output_text.delta", delta=text, logprobs=self._logprobs[self._num_sent :])
            self._num_sent = len(self._logprobs)

    def _close(self, status: str) -> Iterator[Event]:
        if not self._open:
            return
        part = self._part("".join(self._texts), self._logprobs)
        yield self._part_event(
            f"{part['type']}.done", **{key: part[key] for key in ("text", "logprobs") if key in part}
        )
        yield self._part_event("content_part.done", part=part)
        yield from self._done(self._open | {"status": status, "content": [part]})
        self._open, self._texts = None, []

    def _finish(self, is_complete: bool) -> Iterator[Event]:
        status = "completed" if is_complete else "incomplete"
        if is_complete and not self._calls:
            yield from self._extend("message", "")
        yield from self._close(status)
        for call in self._calls:
            item = {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], **call["function"]}
            yield self._item_event("added", item | {"status": "in_progress", "arguments": ""})
            place = {"item_id": item["id"], "output_index": len(self.response["output"])}
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, **call["function"])
            yield from self._done(item | {"status": "completed"})
        self.response |= {"status": status, "usage": self._usage()}
        self.response |= {} if is_complete else {"incomplete_details": {"reason": "max_output_tokens"}}
        if self._chat.body.return_token_ids:
            self.response |= {"token_ids": self._token_ids, "prompt_token_ids": self._chat.requests[0].prompt_token_ids}
        yield self._event(status, response=self.response)

    def _usage(self) -> dict[str, Any]:
        usage = self._chat.usage(with_cache=True)
        has_reasoning = any(item["type"] == "reasoning" for item in self.response["output"])
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens * has_reasoning},
            "total_tokens": usage["total_tokens"],
        }

    def _part(self, text: str, logprobs: list[Any] | None = None) -> dict[str, Any]:
        if self._open and self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(logprobs or ())}

    def _done(self, item: dict[str, Any]) -> Iterator[Event]:
        yield self._item_event("done", item)
        self.response["output"].append(item)

    def _item_event(self, kind: str, item: dict[str, Any]) -> Event:
        return self._event(f"output_item.{kind}", output_index=len(self.response["output"]), item=item)

    def _part_event(self, kind: str, **fields: Any) -> Event:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self.response["output"]), "content_index": 0}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
