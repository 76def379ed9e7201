"""Anthropic's dialect: /v1/messages and its count_tokens."""

from pintpot.server.dialects.anthropic.request import MessagesBody
from pintpot.server.http.json_io import Json
from pintpot.server.route_helpers import Routes


def add_routes(routes: Routes) -> None:
    def count_tokens(body: MessagesBody) -> Json:
        return {"input_tokens": routes.state.runtime.count_tokens(body.prompt())}

    routes.generate("/v1/messages", MessagesBody)
    routes.compute("/v1/messages/count_tokens", MessagesBody, count_tokens)
