"""What the server says of itself: /health, /props and the list of models."""

import functools
from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import APIRouter, Response

from pintpot.engine import Sampling
from pintpot.runtime import Runtime
from pintpot.server.dialects.llama import sampling_params
from pintpot.server.http.json_io import Json, json_response
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import ServerState

health_router = APIRouter()  # needs no key, so that a health check need hold no secret


@health_router.get("/health")
@health_router.head("/health", include_in_schema=False)  # `wget --spider`
@health_router.api_route("/v1/health", methods=["GET", "HEAD"], include_in_schema=False)
async def health() -> Response:
    return json_response({"status": "ok"})


def _props(state: ServerState, sampling: dict[str, Sampling]) -> Json:
    runtime, limit = state.runtime, -1 if state.max_tokens is None else state.max_tokens
    by_kind = {
        kind: sampling_params(each) | {"n_predict": limit} for kind, each in sampling.items()
    }
    params = by_kind.get("chat", by_kind["raw"])
    stats = asdict(runtime.stats())
    return {
        "default_generation_settings": {"n_ctx": runtime.ctx_size, "params": params},
        "default_params": by_kind,
        "total_slots": runtime.plan.engine.parallel,
        "model_alias": runtime.name,
        "model_path": str(runtime.checkpoint.path),
        "modalities": {"vision": runtime.has_vision, "audio": False},
        "chat_template": runtime.template.source,
        "bos_token": runtime.tokenizer.bos_text,
        "eos_token": runtime.tokenizer.eos_text,
        "device": runtime.device,
        "kernel_launches": runtime.kernel_launches or 0,
        "backend": runtime.describe(),
        "plan": runtime.plan.summary(),
        "requests": {name: stats.pop(name) for name in ("running", "waiting")},
        "totals": stats.pop("totals"),
        "cache": stats,
    }


def _model(runtime: Runtime) -> Json:
    """With the fields of OpenAI, Anthropic, OpenRouter, vLLM and llama-server."""
    inputs = ["text", *["image"] * runtime.has_vision]
    started = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": runtime.name,
        "object": "model",
        "created": int(started.timestamp()),
        "owned_by": "pintpot",
        "type": "model",
        "display_name": runtime.name,
        "created_at": started.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": runtime.ctx_size,
        "max_model_len": runtime.ctx_size,
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "meta": {"n_ctx": runtime.ctx_size, "n_vocab": runtime.tokenizer.vocab_size},
    }


def add_routes(routes: Routes) -> None:
    runtime = routes.state.runtime
    model, sampling = _model(runtime), functools.cache(runtime.default_sampling)

    @routes.router.get("/props")
    def props() -> Response:
        return json_response(_props(routes.state, sampling()))

    @routes.router.get("/v1/models")
    @routes.router.get("/models", include_in_schema=False)
    async def models() -> Response:
        capabilities = ["completion", *["multimodal"] * runtime.has_vision]  # llama-server's words
        # Codex looks for this array.
        names = [{"name": runtime.name, "model": runtime.name, "capabilities": capabilities}]
        paging = {"has_more": False, "first_id": runtime.name, "last_id": runtime.name}
        return json_response({"object": "list", "data": [model], "models": names} | paging)

    @routes.router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Any name means the one model, as it does in a request."""
        return json_response(model) if name else await models()
