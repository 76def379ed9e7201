"""The page's files, which need no key, and the two routes that it calls, which do."""

from dataclasses import asdict
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pintpot.server.http.json_io import RequestModel, json_response, read_body
from pintpot.server.page import clients, markdown
from pintpot.server.serving import ServerState

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",  # attachments
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # with no policy allowed, innerHTML and its like throw
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",  # an upgrade must not meet the old scripts
}
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class MarkdownBody(RequestModel):
    text: str = Field(max_length=markdown.MAX_CHARACTERS)


class ClientsBody(RequestModel):
    # Behind a proxy or a published port, only the browser knows it.
    address: str = Field(pattern=r"^https?://\S+$", max_length=2000)
    model: str = ""


def page_router(state: ServerState) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    keyed = [Depends(state.access.require_key)]
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in (files("pintpot.server.page") / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    @routes.api_route("/page/{name}", methods=["GET", "HEAD"])
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        content, media_type = assets[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await asset("index.html")

    @routes.post("/page/markdown", dependencies=keyed)
    async def parsed(request: Request) -> Response:
        body = await read_body(request, MarkdownBody)
        return json_response(await run_in_threadpool(markdown.parse, body.text))

    @routes.post("/page/clients", dependencies=keyed)
    async def setups(request: Request) -> Response:
        """None, until a first load has chosen the model's context."""
        body = await read_body(request, ClientsBody)
        entry = await state.find(body.model)
        if not (info := state.models.status(entry).info):
            return json_response([])
        address, needs_key = body.address.rstrip("/"), bool(state.access.keys)
        target = clients.Endpoint(address, entry.name, info.ctx_size, needs_key, info.has_vision)
        return json_response([asdict(setup) for setup in clients.setups(target)])

    return routes
