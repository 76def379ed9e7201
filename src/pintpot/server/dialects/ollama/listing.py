"""What Ollama's clients ask about models: tags, ps, show and version. None of them loads one."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from fastapi import Response
from pydantic import AliasChoices, Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pintpot.chat.formats import built_in_template, format_of
from pintpot.chat.infill import can_infill
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.hub.local import local_models
from pintpot.loader import open_headers
from pintpot.loader.details import ModelDetails, describe, details_of
from pintpot.runtime.catalog import Entry
from pintpot.runtime.switcher import Switcher
from pintpot.server.http.json_io import Json, RequestModel, json_response
from pintpot.server.route_helpers import Routes
from pintpot.vision.find_mmproj import has_local_encoder

API_VERSION = "0.13.0"  # the Ollama whose fields these routes have; clients test for a minimum
_NEVER = timedelta(days=100 * 365)  # as Ollama, which has no other way to say it


class NameBody(RequestModel):
    model: str = Field(validation_alias=AliasChoices("model", "name"))


def digest(text: str) -> str:
    """Clients use it to tell things apart. Hashing the weights would take minutes."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


@contextmanager
def _headers(models: Switcher, entry: Entry) -> Iterator[Checkpoint]:
    with models.peek(entry) as runtime:
        if runtime:
            yield runtime.checkpoint
            return
    yield open_headers(entry.path)


def _modified(path: Path) -> str:
    seconds = 0.0
    with suppress(OSError):  # a loaded model's file may have been deleted
        seconds = path.stat().st_mtime
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _details(details: ModelDetails) -> Json:
    count = details.parameters
    return {
        "parent_model": "",
        "format": details.format,
        "family": details.architecture,
        "families": [details.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": details.quant,
    }


def _summary(entry: Entry, details: ModelDetails) -> Json:
    # Clients add Ollama's default tag to a name, and then look for it in this list.
    name = entry.name if ":" in entry.name else f"{entry.name}:latest"
    return {
        "name": name,
        "model": name,
        "digest": digest(f"{name} {_modified(entry.path)}"),
        "size": entry.size or details.weight_bytes,
        "details": _details(details),
    }


def _tags(models: Switcher) -> Iterator[Json]:
    stored = {model.path: model for model in local_models()}
    for entry in models.catalog.entries():
        with suppress(ModelError):
            if entry.path in stored:
                details = describe(stored[entry.path])  # which is cached
            else:
                with _headers(models, entry) as checkpoint:
                    details = details_of(checkpoint, entry.name)
            yield _summary(entry, details) | {"modified_at": _modified(entry.path)}


def _running(models: Switcher) -> Iterator[Json]:
    entry = models.loaded
    with models.peek(entry) as runtime:
        if entry and runtime:
            memories = runtime.plan.fit.memories
            left = min(models.status(entry).expires_in, _NEVER.total_seconds())
            details = details_of(runtime.checkpoint, entry.name)
            yield _summary(entry, details) | {
                "size": sum(memory.peak for memory in memories),
                "size_vram": sum(memory.peak for memory in memories if memory.kind == "vram"),
                "expires_at": (datetime.now(UTC) + timedelta(seconds=left)).isoformat(),
                "context_length": runtime.ctx_size,
            }


def _show(models: Switcher, entry: Entry) -> Json:
    info = models.status(entry).info  # if it has ever been loaded
    with _headers(models, entry) as checkpoint:
        details = details_of(checkpoint, entry.name)
        has_vision = info.has_vision if info else has_local_encoder(checkpoint)
        capabilities = _capabilities(checkpoint, has_vision)
    sizes: dict[str, Any] = {
        key: value
        for key, value in checkpoint.hyperparameters.items()
        if isinstance(value, int | float | str)
    }
    if info:  # clients fill whatever they are told
        sizes["context_length"] = info.ctx_size
    general = {"architecture": details.architecture, "parameter_count": details.parameters}
    # Continue completes code only if it finds this word, which Ollama's own templates would use.
    suffix = "{# .Suffix is supported #}" * ("insert" in capabilities)
    return {
        "capabilities": capabilities,
        "details": _details(details),
        "model_info": {f"general.{key}": value for key, value in general.items()}
        | {f"{details.architecture}.{key}": value for key, value in sizes.items()},
        "template": (checkpoint.chat_template or "") + suffix,
        "parameters": f"num_ctx {info.ctx_size}" if info else "",
        "modified_at": _modified(entry.path),
    }


def _capabilities(checkpoint: Checkpoint, has_vision: bool) -> list[str]:
    if checkpoint.hyperparameters.get("pooling_type"):
        return ["embedding"]
    tokens = set(checkpoint.vocabulary.tokens if checkpoint.vocabulary else ())
    template = checkpoint.chat_template or built_in_template(tokens)
    found = {
        "completion": True,
        "tools": True,  # a template that has none is given them
        "thinking": format_of(template).can_think(template),
        "vision": has_vision,
        "insert": can_infill(tokens),
    }
    return [name for name, has in found.items() if has]


def add_routes(routes: Routes) -> None:
    state, models = routes.state, routes.state.models

    @routes.router.get("/api/version")
    async def version() -> Response:
        return json_response({"version": API_VERSION})

    @routes.router.get("/api/tags")
    def tags() -> Response:
        return json_response({"models": list(_tags(models))})

    @routes.router.get("/api/ps")
    def running() -> Response:
        return json_response({"models": list(_running(models))})

    async def show(body: NameBody) -> Response:
        entry = await state.find(body.model)
        try:
            return json_response(await run_in_threadpool(_show, models, entry))
        except ModelError as error:
            raise HTTPException(500, str(error)) from None

    routes.post("/api/show", NameBody, show)
