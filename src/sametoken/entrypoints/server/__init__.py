"""An OpenAI-compatible HTTP server. It needs the `server` extra."""

from ...utils.extras import require_extra

require_extra("the server", "server", "starlette", "uvicorn", "prometheus_client", "python_multipart")
