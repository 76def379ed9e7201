"""Errors as HTTP responses, in OpenAI's shape, Anthropic's or Ollama's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pintpot.errors import ContextOverflowError, QueueFullError, RequestError, UnavailableError
from pintpot.runtime import Done, GenerationError
from pintpot.server.http.json_io import Json, json_response

EXPECTED = (RequestError, QueueFullError, UnavailableError, HTTPException, ClientDisconnect)

_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(frozen=True)
class ErrorInfo:
    status: int
    message: str
    headers: Mapping[str, str] = field(default_factory=dict)
    overflow: ContextOverflowError | None = None

    @classmethod
    def of(cls, error: Exception) -> "ErrorInfo":
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, error.headers or {})
        if isinstance(error, QueueFullError):
            return cls(429, str(error), {"retry-after": "2"})
        if isinstance(error, UnavailableError):
            return cls(503, str(error), {"retry-after": "2"})
        if isinstance(error, ContextOverflowError):
            return cls(400, str(error), overflow=error)
        if isinstance(error, RequestError | ClientDisconnect):
            return cls(400, str(error))
        name = type(error).__name__
        return cls(500, f"pintpot failed with {name}. The server's log has the details.")

    @classmethod
    def of_done(cls, done: Done) -> "ErrorInfo | None":
        """None if the answer is whole."""
        error = 400 if done.finish.bad_request else 500
        status = {"error": error, "cancelled": 503}.get(done.finish.reason)
        return cls(status, str(GenerationError(done.finish))) if status else None

    @property
    def code(self) -> str | None:
        return "context_length_exceeded" if self.overflow else _OPENAI_CODES.get(self.status)

    def for_openai(self) -> Json:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _OPENAI_TYPES.get(self.status, usual)
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self) -> Json:
        message = self.message
        if overflow := self.overflow:  # Claude Code compacts on these very words
            most = overflow.context_tokens - (overflow.prompt_tokens == overflow.context_tokens)
            message = f"prompt is too long: {overflow.prompt_tokens} tokens > {most} maximum"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def for_ollama(self) -> Json:
        return {"error": self.message}

    def response(self, request: Request) -> Response:
        path = request.scope["path"]
        anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
        body = self.for_anthropic() if anthropic else self.for_openai()
        response = json_response(
            self.for_ollama() if path.startswith("/api/") else body, self.status
        )
        response.headers.update(self.headers)
        return response


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        detail = f"{request.method} {request.scope['path']}: {error.detail}"
        error = HTTPException(error.status_code, detail, error.headers)
    return ErrorInfo.of(error).response(request)
