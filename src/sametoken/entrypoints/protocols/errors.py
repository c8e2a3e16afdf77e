"""A refusal or a failure with its HTTP status. Each API gives it a shape of its own."""

from ...engine.request_output import RequestOutput
from ...errors import ArgumentError, ContextError, SametokenError


class ApiError(ArgumentError):
    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: SametokenError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return cls(str(error), status=400 if isinstance(error, ValueError) else 503, code=code)


def raise_if_failed(output: RequestOutput) -> None:
    if output.error:
        raise ApiError(output.error, status=500 if output.error_kind == "aborted" else 400, code="generation_failed")
