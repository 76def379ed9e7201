"""JSON in and out, and errors in OpenAI's shape."""

import json
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pintpot.errors import ContextOverflowError, RequestError

MAX_BODY_BYTES = 32 << 20  # 128 bytes for each token of the longest context

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def to_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode(errors="replace")


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


async def read_body(request: Request, shape: type[Body]) -> Body:
    """Read JSON whatever the Content-Type says, since `curl -d` calls it a form."""
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    return await run_in_threadpool(_parse, data, shape)


def _parse(data: bytearray, shape: type[Body]) -> Body:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    try:  # clients send null for a field that they leave to the server
        return shape.model_validate({key: item for key, item in value.items() if item is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        # Of a field with several forms, pydantic's first complaint names only one.
        forms = name in shape.model_fields and shape.model_fields[name].description
        problem = f"it must be {forms}" if forms else first["msg"]
        raise RequestError(f"Invalid '{name}': {problem}.") from None


def error_body(message: str, status: int, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        response = json_response(error_body(message, error.status_code), error.status_code)
        response.headers.update(error.headers or {})
        return response
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else None
    return json_response(error_body(str(error), 400, code), 400)


async def fault_response(request: Request, error: Exception) -> Response:
    """For a fault of our own, which the server logs."""
    message = f"pintpot failed with {type(error).__name__}. The server's log has the details."
    return json_response(error_body(message, 500), 500)
