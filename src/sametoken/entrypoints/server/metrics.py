"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...engine.core import EngineStats
from ...engine.request_output import RequestOutput

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_TOKENS = {
    "prompt": "Tokens in prompts",
    "cached": "Prompt tokens that came from the prefix cache",
    "generated": "Tokens generated",
    "drafted": "Draft tokens that the model checked",
    "accepted": "Draft tokens that the model accepted",
}
_LEVELS = {  # in the order of `EngineStats`
    "sequences_running": "Sequences that hold pages",
    "sequences_waiting": "Sequences in the queue",
    "cache_used_tokens": "The part of the KV cache that sequences hold",
    "cache_capacity_tokens": "The KV cache's size",
}


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._tokens = [Counter(f"sametoken_{name}_tokens", text, registry=registry) for name, text in _TOKENS.items()]
        self._levels = [Gauge(f"sametoken_{name}", text, registry=registry) for name, text in _LEVELS.items()]
        self._ended = Counter("sametoken_sequences", "Sequences that have ended", ["reason"], registry=registry)
        self._preemptions = Counter("sametoken_preemptions", "Sequences that gave up their pages", registry=registry)
        self._first_token, self._total = (
            Histogram(f"sametoken_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("first_token", "From arrival to the first token"),
                ("sequence", "From arrival to the end"),
            )
        )
        self._responses = Counter("sametoken_responses", "HTTP responses", ["status"], registry=registry)

    def record(self, output: RequestOutput) -> None:
        """A request's last output."""
        stats = output.stats
        assert stats
        counts = (
            len(output.request.prompt_token_ids),
            stats.cached_tokens,
            output.num_generated,
            stats.drafted,
            stats.accepted,
        )
        for counter, count in zip(self._tokens, counts, strict=True):
            counter.inc(count)
        reason = "aborted" if output.error_kind == "aborted" else output.finish_reason
        self._ended.labels("engine_fault" if output.is_engine_fault else reason).inc()
        self._preemptions.inc(stats.preemptions)
        self._total.observe(stats.total_seconds)
        if output.num_generated:
            self._first_token.observe(stats.first_token_seconds)

    def counting(self, app: ASGIApp) -> ASGIApp:
        """The app, with each of its responses counted by status."""

        async def counted_app(scope: Scope, receive: Receive, send: Send) -> None:
            async def counted_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._responses.labels(message["status"]).inc()
                await send(message)

            await app(scope, receive, counted_send)

        return counted_app

    def observe(self, stats: EngineStats) -> None:
        for gauge, level in zip(self._levels, stats, strict=True):
            gauge.set(level)

    def render(self) -> bytes:
        return generate_latest(self._registry)
