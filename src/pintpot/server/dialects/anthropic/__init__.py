"""Anthropic's dialect: /v1/messages and its count_tokens."""

from pintpot.runtime import Runtime
from pintpot.server.dialects.anthropic.request import MessagesBody
from pintpot.server.http.json_io import Json
from pintpot.server.route_helpers import Routes


def _count_tokens(body: MessagesBody, runtime: Runtime) -> Json:
    return {"input_tokens": runtime.count_tokens(body.prompt())}


def add_routes(routes: Routes) -> None:
    routes.generate("/v1/messages", MessagesBody)
    routes.with_model("/v1/messages/count_tokens", MessagesBody, _count_tokens)
