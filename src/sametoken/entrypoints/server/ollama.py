"""The routes by which Ollama's clients find the server and its model."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ...runtime.text import TextEngine
from ...version import __version__
from ..protocols.ollama import timestamp
from ..protocols.ollama.bodies import ShowBody
from ..protocols.ollama.prompts import infill_format
from .openapi import PostRoute
from .quick_answers import answer
from .service import Service, json_response

_API_VERSION = "0.14.0"  # clients turn features on by Ollama's version number, so ours would turn them off
_NEVER = "2200-01-01T00:00:00Z"
_OPTION_NAMES = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_OPTION_NAMES |= {"repetition_penalty": "repeat_penalty", "max_new_tokens": "num_predict"}


def routes(service: Service, engine: TextEngine) -> list[Route]:
    target, context_length = engine.models.target, engine.inputs.context_length
    name, started = service.name if ":" in service.name else f"{service.name}:latest", timestamp(int(time.time()))
    details = _details(engine)
    card = {"name": name, "model": name, "size": target.num_bytes, "digest": engine.fingerprint, "details": details}
    size_on_gpu = target.num_bytes if engine.config.is_on_gpu else 0
    running = {"expires_at": _NEVER, "size_vram": size_on_gpu, "context_length": context_length}

    def fixed(path: str, body: Any) -> Route:
        async def get(_: Request) -> Response:
            return json_response(body)

        return Route(path, get)

    async def root(_: Request) -> Response:
        return PlainTextResponse("Ollama is running")  # some clients look for these very words

    async def show(request: Request) -> Response:
        return await answer(service, request, ShowBody, lambda _: {**_description(engine), "modified_at": started})

    return [
        Route("/", root),
        fixed("/api/version", {"version": _API_VERSION, "sametoken_version": __version__}),
        fixed("/api/tags", {"models": [card | {"modified_at": started}]}),
        fixed("/api/ps", {"models": [card | running]}),
        PostRoute("/api/show", show, ShowBody),
    ]


def _details(engine: TextEngine) -> dict[str, Any]:
    target, checkpoint = engine.models.target, engine.models.checkpoint
    family, count = target.model.model_type, target.num_values
    stored_types = "+".join(checkpoint.quantized_types) if checkpoint else ""
    return {
        "parent_model": "",
        "format": "gguf" if checkpoint and not checkpoint.takes_updates else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 10**9 else f"{count / 1e6:.2f}M",
        "quantization_level": engine.config.quantize or stored_types or "none",
    }


def _description(engine: TextEngine) -> dict[str, Any]:
    """Every chat template takes tools, in its own format or in the generic one."""
    text, target, settings = engine.text, engine.models.target, engine.inputs.defaults.settings
    family = target.model.model_type
    capabilities = {
        "completion": True,
        "tools": text.has_chat_template,
        "thinking": text.has_chat_template and text.dialect().may_think,
        "insert": infill_format(text.tokenizer),
    }
    options = {theirs: settings[ours] for ours, theirs in _OPTION_NAMES.items() if ours in settings}
    options["num_ctx"] = engine.inputs.context_length
    return {
        "modelfile": "",
        "parameters": "\n".join(f"{name} {value}" for name, value in options.items()),
        "template": text.templates.sources.get("default", "{{ .Prompt }}"),
        "details": _details(engine),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": target.num_values,
            f"{family}.context_length": engine.inputs.context_length,
            f"{family}.embedding_length": target.model.hidden_size,
            f"{family}.vocab_size": target.model.vocab_size,
        },
        "capabilities": [name for name, has in capabilities.items() if has],
    }
