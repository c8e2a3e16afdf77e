"""The public entry point for text, for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, Unpack

from ..engine.output_processor import DeltaBuilder, to_completion, to_score
from ..inputs import SamplingParams
from ..outputs import Completion, Delta, Score
from ..text.chat import Message
from ..text.chat_request import ChatOptions
from .llm import Continuations, NamedTensors, Params, PromptLike, Scored, TextModel


class AsyncLLM(TextModel):
    """`LLM` for asyncio, with the same options and the same results, bit for bit.

    Making one loads the model, which blocks. In a running service, use `await asyncio.to_thread(AsyncLLM, model)`.
    After that, tokenising and generating happen on other threads, and the requests of all tasks share batches.
    Cancelling a task frees its sequences at the next step. A stream that is kept in a variable runs until it is closed.
    """

    async def generate(self, prompts: PromptLike | Sequence[PromptLike], params: Params = None) -> list[Completion]:
        """As `LLM.generate`."""
        requests = await asyncio.to_thread(self._engine.prompt_requests, prompts, params)
        return list(map(to_completion, await self._engine.client.run_async(requests)))

    async def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """As `LLM.chat`."""
        requests = await asyncio.to_thread(self._engine.chat_requests, conversations, params, **options)
        return list(map(to_completion, await self._engine.client.run_async(requests)))

    async def stream(
        self,
        prompt: PromptLike | Sequence[Message],
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Delta, None]:
        """As `LLM.stream`, for `async for`. The prompt is checked when the first delta is awaited."""
        requests = await asyncio.to_thread(self._engine.stream_requests, prompt, params, **options)
        deltas = DeltaBuilder()
        async with contextlib.aclosing(self._engine.client.stream_async(requests)) as outputs:
            async for output in outputs:
                yield deltas.to_delta(output)

    async def score(
        self,
        prompts: Scored | Sequence[Scored],
        continuations: Continuations = None,
        *,
        top_logprobs: int = 0,
        temperature: float = 0.0,
    ) -> list[Score]:
        """As `LLM.score`."""
        requests = await asyncio.to_thread(
            self._engine.scoring_requests, prompts, continuations, top_logprobs, temperature
        )
        return list(map(to_score, await self._engine.client.run_async(requests)))

    async def load_weights(self, named_tensors: NamedTensors, *, adapter_config: Any = None) -> None:
        """As `LLM.load_weights`. Once it has begun, cancelling the task does not stop it."""
        await asyncio.to_thread(self._load_weights, named_tensors, adapter_config)

    async def aclose(self) -> None:
        """As `close`, without holding up the event loop for the rest of a step."""
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
