"""Ollama's dialect, under /api. Its embeddings are in `../embeddings.py`."""

from fastapi import Response

from pintpot.server.dialects.ollama import listing, store
from pintpot.server.dialects.ollama.request import ChatBody, GenerateBody, OllamaFields
from pintpot.server.generation import GenerationResponse
from pintpot.server.http.json_io import json_response
from pintpot.server.route_helpers import Routes


def add_routes(routes: Routes) -> None:
    state = routes.state

    async def generate(body: OllamaFields) -> Response:
        if not body.is_empty:
            return GenerationResponse(state, body)
        if unloads := body.keep_alive == 0:
            await state.unload(body.model)
        else:
            async with state.using(body.model, body.keep_alive):
                pass
        ending = {"done": True, "done_reason": "unload" if unloads else "load"}
        return json_response(body.lines.line() | ending)

    routes.post("/api/chat", ChatBody, generate)
    routes.post("/api/generate", GenerateBody, generate)
    listing.add_routes(routes)
    store.add_routes(routes)
