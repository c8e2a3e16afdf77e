"""`/v1/responses`: a chat's outputs as items and events. A whole response is the last event of its stream."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from ....engine.request_output import RequestOutput
from ....outputs import ToolCall
from ....text.detokenizer import Detokenizer
from ....text.thinking import AnswerFinder
from ..errors import ApiError
from ..json_text import json_pieces
from .choices import OpenAIHandler
from .responses_body import LOGPROBS, ResponsesBody

Event = dict[str, Any]
_ECHOED = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "truncation")
_ECHOED_PARTS = ("reasoning", "text", "tool_choice", "tools")


class ResponsesHandler(OpenAIHandler):
    """Its items are the reasoning, the message and the calls, in that order."""

    repeats_reply = True
    body: ResponsesBody

    def whole(self, outputs: list[RequestOutput]) -> Iterable[str]:
        *_, last = self._events(*outputs)
        return json_pieces(last["response"])

    def first_events(self) -> bytes:
        empty: Event = self.response | {"output": []}
        return _encoded(self._event(kind, response=empty) for kind in ("created", "in_progress"))

    def events(self, output: RequestOutput) -> bytes:
        return _encoded(self._events(output))

    def last_events(self, error: ApiError | None) -> bytes:
        if not error:
            return b""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return _encoded([self._event("failed", response=self.response)])

    def _prepare(self) -> None:
        super()._prepare()
        (request,), self._numbers = self.requests, itertools.count()
        assert request.reply_format
        echoed = self.body.model_dump(include={*_ECHOED, *_ECHOED_PARTS}, by_alias=True)
        echoed |= {name: getattr(request.params, name) for name in ("temperature", "top_p") if echoed[name] is None}
        fixed = {"id": _new_id("resp"), "object": "response", "store": False, "previous_response_id": None}
        unset: Event = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None, "output": []}
        self.response: dict[str, Any] = fixed | {"created_at": self.created} | self._provenance() | echoed | unset
        self._open: dict[str, Any] | None = None
        self._texts, self._calls = list[str](), list[ToolCall]()  # of the open item, and for the reply's end
        self._logprobs, self._token_ids = list[Any](), list[int]()
        self._finder = AnswerFinder(request.reply_format.thinking)
        self._detokenizer, self._num_reasoning_tokens = request.decode and Detokenizer(request.decode, ()), 0

    def _events(self, output: RequestOutput) -> Iterator[Event]:
        delta = self.read(output)
        self._calls += delta.tool_calls
        self._logprobs += self._token_entries(output) if LOGPROBS in self.body.include or self.body.top_logprobs else []
        self._token_ids += output.token_ids
        self._count_reasoning(output.token_ids)
        if delta.reasoning:
            yield from self._extend("reasoning", delta.reasoning)
        if delta.content:
            yield from self._extend("message", delta.content)
        if delta.finish_reason:
            yield from self._finish(delta.finish_reason != "length")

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
            function = {"name": call.name, "arguments": call.arguments}
            item = {"type": "function_call", "id": _new_id("fc"), "call_id": call.id, **function}
            yield self._item_event("added", item | {"status": "in_progress", "arguments": ""})
            place = {"item_id": item["id"], "output_index": len(self.response["output"])}
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, **function)
            yield from self._done(item | {"status": "completed"})
        self.response |= {"status": status, "usage": self._usage()}
        self.response |= {} if is_complete else {"incomplete_details": {"reason": "max_output_tokens"}}
        if self.body.return_token_ids:
            self.response |= {"token_ids": self._token_ids, "prompt_token_ids": self.requests[0].prompt_token_ids}
        yield self._event(status, response=self.response)

    def _usage(self) -> dict[str, Any]:
        has_reasoning = any(item["type"] == "reasoning" for item in self.response["output"])
        return {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.num_cached, "cache_write_tokens": 0},
            "output_tokens": self.num_generated,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens * has_reasoning},
            "total_tokens": self.num_prompt_tokens + self.num_generated,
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


def _encoded(events: Iterable[Event]) -> bytes:
    return "".join(f"event: {each['type']}\ndata: {''.join(json_pieces(each))}\n\n" for each in events).encode()


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
