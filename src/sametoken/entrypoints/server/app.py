"""Puts the routes together."""

import time
from importlib.metadata import version
from typing import Any

import fastapi
import pydantic
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ...engine.core import EngineCore
from ...errors import SametokenError
from ...runtime.speech import SpeechEngine
from ...runtime.text import TextEngine
from ..protocols.endpoints import ENDPOINTS
from ..protocols.errors import ApiError
from ..protocols.openai.audio import AudioForm
from . import audio, text, tokens
from .guards import Guard
from .origins import OriginGuard, OriginPolicy
from .service import Service, error_response, json_response

_CLIENT_LEFT = 499


def create_app(
    engine: TextEngine | SpeechEngine,
    *,
    name: str,
    api_key: str | None,
    max_queue: int,
    max_body_bytes: int,
    max_reply_values: int,
    origins: OriginPolicy,
) -> ASGIApp:
    service, schemas = Service(engine, name, max_queue, max_reply_values), dict[str, Any]()
    app = fastapi.FastAPI(title="sametoken", version=version("sametoken"), docs_url=None, redoc_url=None)

    def post(path: str, handler: Any, media_type: str, body: type[pydantic.BaseModel]) -> None:
        """Handlers read their own bodies, to bound the work and to answer in their API's shape."""
        schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        described = {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}
        app.add_api_route(path, handler, methods=["POST"], openapi_extra=described)

    if isinstance(engine, TextEngine):
        for path, endpoint in ENDPOINTS.items():
            post(path, text.route(path, service, engine), "application/json", endpoint.body)
        token_routes = tokens.TokenRoutes(service, engine)
        post("/tokenize", token_routes.tokenize, "application/json", tokens.TokenizeBody)
        post("/detokenize", token_routes.detokenize, "application/json", tokens.DetokenizeBody)
        app.add_api_route("/tokenizer_info", token_routes.tokenizer_info)
    else:
        routes = audio.AudioRoutes(service, engine)
        for path in audio.TASKS:
            post(path, routes.transcribe, "multipart/form-data", AudioForm)
    _add_status_routes(app, service)
    for kind in (SametokenError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    # These stand outside the app, so that they see its 500s too. A preflight has no key, so CORS comes before that.
    return service.metrics.counting(OriginGuard(Guard(app, api_key, max_body_bytes), origins))


def _add_status_routes(app: fastapi.FastAPI, service: Service) -> None:
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "sametoken"}

    @app.get("/v1/models")
    async def models() -> fastapi.Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> fastapi.Response:
        service.check_model(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> fastapi.Response:
        problem = service.health.problem()
        return json_response({"status": problem or "ok"}, 503 if problem else 200)

    @app.get("/metrics")
    async def metrics() -> fastapi.Response:
        if service.client.is_alive:
            service.metrics.observe(await service.client.call_async(EngineCore.stats))
        return fastapi.Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def _error_response(request: fastapi.Request, cause: Exception) -> fastapi.Response:
    headers: Any = None
    if isinstance(cause, SametokenError):
        error = ApiError.of(cause)
        headers = {"Retry-After": "1"} if error.status == 429 else None
    elif isinstance(cause, HTTPException):
        error, headers = ApiError(f"{request.url.path}: {cause.detail}", status=cause.status_code), cause.headers
    elif isinstance(cause, ClientDisconnect):
        error = ApiError("the client has left", status=_CLIENT_LEFT)
    else:
        error = ApiError("the server failed. Its log says why", status=500)
    return error_response(request.scope["path"], error, headers)
