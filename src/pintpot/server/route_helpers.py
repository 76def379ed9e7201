"""Routes that take a JSON body, and their description at /openapi.json."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.concurrency import run_in_threadpool

from pintpot.runtime import Runtime
from pintpot.server.generation import GenerationResponse
from pintpot.server.http.json_io import Body, Json, RequestModel, json_response, read_body
from pintpot.server.serving import GenerationBody, ModelBody, ServerState

Named = TypeVar("Named", bound=ModelBody)


class Routes:
    """FastAPI would refuse a body sent as a form, so we read and describe bodies ourselves."""

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.router = APIRouter()
        self._schemas: dict[tuple[str, str], type[RequestModel]] = {}

    def post(
        self,
        paths: str,
        schema: type[Body],
        handler: Callable[[Body], Awaitable[Response]],
        *,
        method: str = "POST",
        owner_only: bool = False,  # it changes what is on disk
    ) -> None:
        """`paths` has the documented path, and then any others that clients use for it."""

        async def endpoint(request: Request) -> Response:
            return await handler(await read_body(request, schema))

        self._schemas[paths.split()[0], method.lower()] = schema
        guards = [Depends(self.state.access.require_owner)] * owner_only
        for path in paths.split():
            self.router.add_api_route(
                path, endpoint, methods=[method], dependencies=guards, include_in_schema=False
            )

    def generate(self, paths: str, schema: type[GenerationBody]) -> None:
        """A route that runs the model."""

        async def handler(body: GenerationBody) -> Response:
            return GenerationResponse(self.state, body)

        self.post(paths, schema, handler)

    def with_model(
        self, paths: str, schema: type[Named], result: Callable[[Named, Runtime], object]
    ) -> None:
        """A route whose JSON is worked out in a thread, from the model that the body names."""

        async def handler(body: Named) -> Response:
            async with self.state.using(body.model, body.keep_alive) as runtime:
                return await run_in_threadpool(lambda: json_response(result(body, runtime)))

        self.post(paths, schema, handler)

    def describe(self, document: Json) -> Json:
        """Add the POST routes to FastAPI's description of the others."""
        references, shared = models_json_schema(
            [(schema, "validation") for schema in self._schemas.values()],
            ref_template="#/components/schemas/{model}",
        )
        components: dict[str, Any] = document.setdefault("components", {}).setdefault("schemas", {})
        components.update(shared["$defs"])
        for (path, method), schema in self._schemas.items():
            content = {"application/json": {"schema": references[schema, "validation"]}}
            document["paths"][path] = {
                method: {
                    "requestBody": {"required": True, "content": content},
                    "responses": {
                        "200": {"description": "The answer"},
                        "4XX": {"description": "What is wrong with the request"},
                    },
                }
            }
        return document
