"""The routes that list, load and unload models."""

import math
from datetime import UTC, datetime

from fastapi import Response
from starlette.concurrency import run_in_threadpool

from pintpot.runtime.catalog import Entry
from pintpot.runtime.switcher import Status
from pintpot.server.http.json_io import Json, json_response
from pintpot.server.progress import times_ms
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import ModelBody


def status_of(status: Status) -> Json:
    found: Json = {"value": status.value}
    if status.error:
        found |= {"failed": True, "error": status.error}
    if status.expires_in < math.inf:
        found["expires_in"] = round(status.expires_in, 1)
    if status.seconds is not None:
        found |= times_ms(status.seconds, status.seconds_left)
    return found


def _model(entry: Entry, status: Status, started: datetime) -> Json:
    """With the fields of OpenAI, Anthropic, OpenRouter, vLLM and llama-server."""
    model = {
        "id": entry.name,
        "object": "model",
        "created": int(started.timestamp()),
        "owned_by": "pintpot",
        "type": "model",
        "display_name": entry.name,
        "created_at": started.isoformat(),
        "lifecycle": "active",
        "status": status_of(status),
        "embeds": entry.embeds,
    }
    if not (info := status.info):  # the context depends on what is free when it is loaded
        return model
    inputs = ["text", *["image"] * info.has_vision]
    return model | {
        "max_input_tokens": info.ctx_size,
        "max_model_len": info.ctx_size,
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "meta": {"n_ctx": info.ctx_size, "n_vocab": info.vocab_size},
    }


def _for_codex(entry: Entry, status: Status) -> Json:
    has_vision = bool(status.info and status.info.has_vision)
    capabilities = ["completion", *["multimodal"] * has_vision]  # llama-server's words
    return {"name": entry.name, "model": entry.name, "capabilities": capabilities}


def add_routes(routes: Routes) -> None:
    state, switcher = routes.state, routes.state.models
    started = datetime.now(UTC).replace(microsecond=0)

    @routes.router.get("/v1/models")
    @routes.router.get("/models", include_in_schema=False)
    async def models() -> Response:
        entries = await run_in_threadpool(switcher.catalog.entries)
        entries.sort(key=lambda entry: entry != switcher.latest)  # many clients take the first
        found = {entry: switcher.status(entry) for entry in entries}
        return json_response(
            {
                "object": "list",
                "data": [_model(*each, started) for each in found.items()],
                "models": [_for_codex(*each) for each in found.items()],
                "has_more": False,
                "first_id": entries[0].name if entries else None,
                "last_id": entries[-1].name if entries else None,
            }
        )

    @routes.router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if not name:
            return await models()
        entry = await state.find(name)
        return json_response(_model(entry, switcher.status(entry), started))

    async def load(body: ModelBody) -> Response:
        async with state.using(body.model, body.keep_alive):
            return json_response({"success": True})

    async def unload(body: ModelBody) -> Response:
        await state.unload(body.model)
        return json_response({"success": True})

    routes.post("/models/load", ModelBody, load)
    routes.post("/models/unload", ModelBody, unload)
