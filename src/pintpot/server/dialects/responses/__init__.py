"""OpenAI's Responses dialect, as Codex speaks it. No response is stored."""

from fastapi import Response

from pintpot.errors import ContextOverflowError
from pintpot.server.dialects.common import results
from pintpot.server.dialects.responses.request import ResponsesFields
from pintpot.server.dialects.responses.response import ResponsesBuilder
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json, to_events
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import STREAM_HEADERS, ResponseBuilder, ServerState


class ResponsesBody(ResponsesFields):
    def prepare(self, state: ServerState) -> ResponseBuilder:
        builder = ResponsesBuilder(state.runtime, self)
        # Codex probes with no input. Reading its instructions and tools warms the cache.
        body = self if self.input else self.model_copy(update={"max_completion_tokens": 0})
        builder.jobs = body.jobs(state, [self.prompt()], results.engine_top_logprobs(builder.top))
        return builder


def add_routes(routes: Routes) -> None:
    state = routes.state

    async def respond(body: ResponsesBody) -> Response:
        try:
            return await state.generate(body)
        except ContextOverflowError as error:
            if not body.stream:
                raise
            builder = ResponsesBuilder(state.runtime, body)  # Codex compacts only on this event
            events = [*builder.on_start(), *builder.on_error(ErrorInfo.of(error))]
            return Response(to_events(events), headers=STREAM_HEADERS)

    def input_tokens(body: ResponsesBody) -> Json:
        count = state.runtime.count_tokens(body.prompt())
        return {"object": "response.input_tokens", "input_tokens": count}

    routes.post("/v1/responses /responses", ResponsesBody, respond)
    routes.compute("/v1/responses/input_tokens", ResponsesBody, input_tokens)
