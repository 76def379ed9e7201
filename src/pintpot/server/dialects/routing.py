"""Routes that take a JSON body, and their description at /openapi.json."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic.json_schema import models_json_schema

from pintpot.server.dialects.fields import GenerationFields
from pintpot.server.http.exchange import Service
from pintpot.server.http.wire import Body, Json, WireModel, read_body


class Routes:
    """FastAPI would refuse a body sent as a form, so we read and describe bodies ourselves."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.router = APIRouter()
        self._shapes: dict[str, type[WireModel]] = {}

    def post(
        self, paths: str, shape: type[Body], answer: Callable[[Body], Awaitable[Response]]
    ) -> None:
        """`paths` has the documented path, and then any others that clients use for it."""

        async def endpoint(request: Request) -> Response:
            return await answer(await read_body(request, shape))

        self._shapes[paths.split()[0]] = shape
        for path in paths.split():
            self.router.add_api_route(path, endpoint, methods=["POST"], include_in_schema=False)

    def generate(self, paths: str, shape: type[GenerationFields]) -> None:
        self.post(paths, shape, lambda body: self.service.answer(body.reply, body.stream))

    def describe(self, document: Json) -> Json:
        """Add the POST routes to FastAPI's description of the others."""
        schemas, shared = models_json_schema(
            [(shape, "validation") for shape in self._shapes.values()],
            ref_template="#/components/schemas/{model}",
        )
        components: dict[str, Any] = document.setdefault("components", {}).setdefault("schemas", {})
        components.update(shared["$defs"])
        for path, shape in self._shapes.items():
            content = {"application/json": {"schema": schemas[shape, "validation"]}}
            document["paths"][path] = {
                "post": {
                    "requestBody": {"required": True, "content": content},
                    "responses": {
                        "200": {"description": "The answer"},
                        "4XX": {"description": "What is wrong with the request"},
                    },
                }
            }
        return document
