"""OpenAI's Responses dialect, as Codex speaks it. No response is stored."""

from functools import cached_property

from pintpot.runtime import Runtime
from pintpot.server.dialects.common import results
from pintpot.server.dialects.responses.request import ResponsesFields
from pintpot.server.dialects.responses.response import ResponsesBuilder
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import Events, ResponseBuilder, ServerState


class ResponsesBody(ResponsesFields):
    @cached_property
    def _builder(self) -> ResponsesBuilder:
        """One id and one numbering, even if the stream begins before the model is loaded."""
        return ResponsesBuilder(self)

    def prepare(self, state: ServerState) -> ResponseBuilder:
        builder = self._builder
        builder.use_model(state.runtime)
        # Codex probes with no input. Reading its instructions and tools warms the cache.
        body = self if self.input else self.model_copy(update={"max_completion_tokens": 0})
        builder.jobs = body.jobs(state, [self.prompt()], results.engine_top_logprobs(builder.top))
        return builder

    def while_waiting(self) -> Events:
        return self._builder.on_start()

    def on_early_error(self, error_info: ErrorInfo) -> Events:
        return [*self._builder.on_start(), *self._builder.on_error(error_info)]

    def streams_error(self, error_info: ErrorInfo) -> bool:
        return error_info.overflow is not None  # Codex compacts only on that event


def _input_tokens(body: ResponsesBody, runtime: Runtime) -> Json:
    return {"object": "response.input_tokens", "input_tokens": runtime.count_tokens(body.prompt())}


def add_routes(routes: Routes) -> None:
    routes.generate("/v1/responses /responses", ResponsesBody)
    routes.with_model("/v1/responses/input_tokens", ResponsesBody, _input_tokens)
