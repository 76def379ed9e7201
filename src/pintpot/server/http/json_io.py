"""Reads JSON bodies, within limits, and writes JSON and server-sent events."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pintpot.errors import RequestError

MAX_BODY_BYTES = 32 << 20  # 128 bytes for each token of the longest context
MAX_NESTING = 128

Json = dict[str, Any]

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


class RequestModel(BaseModel):
    """An object in a request. Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        return {key: item for key, item in value.items() if item is not None}

    def require(self, names: Iterable[str], what: str) -> None:
        """For fields that only some types of an object need."""
        if missing := [name for name in names if name not in self.model_fields_set]:
            raise ValueError(f"{what} needs '{missing[0]}'")


def shorthand(expand: Callable[[str], Any], full: Any) -> BeforeValidator:
    """A string may stand for a value of the type `full`. As a union, errors would name both."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value,
        json_schema_input_type=str | full,
    )


Body = TypeVar("Body", bound=RequestModel)


def to_json(value: object) -> bytes:
    try:
        text = _ENCODER.encode(value)
    except ValueError:  # JSON has no NaN or Infinity, and clients' parsers refuse them
        text = _ENCODER.encode(json.loads(json.dumps(value), parse_constant=lambda _: None))
    return text.encode(errors="replace")


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def to_events(events: Iterable[Json | bytes]) -> bytes:
    """Server-sent events. One that has a `type` is named for it, and bytes go as they are."""
    return b"".join(event if isinstance(event, bytes) else _event(event) for event in events)


def _event(event: Json) -> bytes:
    name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, to_json(event))


async def read_body(request: Request, shape: type[Body]) -> Body:
    """Read JSON whatever the Content-Type says, since `curl -d` calls it a form."""
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    return await run_in_threadpool(_parse, data, shape)


def _parse(data: bytearray, shape: type[Body]) -> Body:
    too_deep = RequestError(f"The body's JSON is nested over the limit of {MAX_NESTING} deep.")
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    if _depth(value) > MAX_NESTING:
        raise too_deep
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        # Of a field with several forms, pydantic's first complaint names only one.
        if forms := name in shape.model_fields and shape.model_fields[name].description:
            raise RequestError(f"Invalid '{name}': it must be {forms}.") from None
        problem = first["msg"].removeprefix("Value error, ")
        path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])[1:]
        raise RequestError(f"Invalid '{path}': {problem}.") from None


def _depth(value: Json) -> int:
    level: list[Any] = [value]
    depth = 0
    while level:
        depth += 1
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return depth
