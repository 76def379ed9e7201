"""What the server says of itself: /health, /props and /slots. None of them wakes a model."""

from dataclasses import asdict
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pintpot.engine import Sampling
from pintpot.runtime import Progress, Runtime
from pintpot.runtime.catalog import Entry
from pintpot.server.dialects.llama import sampling_params
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json, json_response
from pintpot.server.models import status_of
from pintpot.server.progress import prompt_progress
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import ServerState


def health_router(state: ServerState) -> APIRouter:
    """It needs no key, so that a health check need hold no secret."""
    router = APIRouter()

    @router.get("/health")
    @router.head("/health", include_in_schema=False)  # `wget --spider`
    @router.api_route("/v1/health", methods=["GET", "HEAD"], include_in_schema=False)
    async def health(request: Request) -> Response:
        if not (cause := state.models.fault):
            return json_response({"status": "ok"})
        try:
            await state.access.require_key(request)
        except HTTPException:  # the cause may name a path
            cause = "The engine has stopped. The server's log has the cause."
        return json_response({"status": "error"} | ErrorInfo(503, cause).for_openai(), 503)

    return router


def _props_of_server(state: ServerState, entry: Entry | None) -> Json:
    """What can be said with no model in memory."""
    status = state.models.status(entry) if entry else None
    info, stats = status.info if status else None, asdict(state.models.stats())
    return {
        "default_generation_settings": {"n_ctx": info.ctx_size if info else 0, "params": {}},
        "total_slots": info.parallel if info else 0,
        "model_alias": entry and entry.name,
        "model_path": entry and str(entry.path),
        "modalities": {"vision": bool(info and info.has_vision), "audio": False},
        "is_sleeping": True,
        "status": status_of(status) if status else {"value": "unloaded"},
        "requests": {name: stats.pop(name) for name in ("running", "waiting")},
        "totals": stats.pop("totals"),
        "cache": stats,
    }


def _props_of_model(runtime: Runtime, sampling: dict[str, Sampling], limit: int | None) -> Json:
    cap = {"n_predict": -1 if limit is None else limit}
    by_kind = {kind: sampling_params(each) | cap for kind, each in sampling.items()}
    params = by_kind.get("chat", by_kind["raw"])
    return {
        "default_generation_settings": {"n_ctx": runtime.ctx_size, "params": params},
        "default_params": by_kind,
        "is_sleeping": False,
        "chat_template": runtime.template.source,
        "bos_token": runtime.tokenizer.bos_text,
        "eos_token": runtime.tokenizer.eos_text,
        "device": runtime.device,
        "kernel_launches": runtime.kernel_launches or 0,
        "backend": runtime.describe(),
        "plan": runtime.plan.summary(),
    }


def _slot(number: int, ctx_size: int, progress: Progress | None) -> Json:
    slot: Json = {"id": number, "n_ctx": ctx_size, "is_processing": progress is not None}
    if progress:
        slot |= prompt_progress(progress)
        slot["next_token"] = [{"n_decoded": progress.generated}]
    return slot


def add_routes(routes: Routes) -> None:
    state, models = routes.state, routes.state.models
    samplings = WeakKeyDictionary[Runtime, dict[str, Sampling]]()

    async def named(model: str) -> Entry | None:
        return await state.find(model) if model else models.latest

    def props_of(entry: Entry | None) -> Json:
        found = _props_of_server(state, entry)
        with models.peek(entry) as runtime:
            if runtime:
                if runtime not in samplings:
                    samplings[runtime] = runtime.default_sampling()
                found |= _props_of_model(runtime, samplings[runtime], state.max_tokens)
        return found

    @routes.router.get("/props")
    async def props(model: str = "") -> Response:
        return json_response(await run_in_threadpool(props_of, await named(model)))

    @routes.router.get("/slots")
    async def slots(model: str = "") -> Response:
        with models.peek(await named(model)) as runtime:
            if not runtime:
                return json_response([])
            running, info = dict(enumerate(runtime.progress())), runtime.info()
        numbers = range(max(info.parallel, len(running)))
        return json_response([_slot(each, info.ctx_size, running.get(each)) for each in numbers])
