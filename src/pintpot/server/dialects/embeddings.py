"""Embeddings, in OpenAI's shape and in Ollama's two."""

import asyncio
import base64
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from fastapi import Response
from pydantic import Field, StrictInt, StrictStr
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pintpot.core.ops import Floats
from pintpot.engine import Handle
from pintpot.errors import RequestError
from pintpot.runtime import Done, Piece, Runtime
from pintpot.runtime.embeddings import EmbeddingJob, no_pooling, prepare_embedding
from pintpot.server.dialects.common.cancellable import CancellableResponse
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.event_queue import EventQueue
from pintpot.server.http.json_io import Json, json_response
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import ModelBody, ServerState

MAX_INPUTS = 2048  # OpenAI's limit

Input = str | Sequence[int]


class Embedded(NamedTuple):
    model: str
    vectors: list[Floats]
    tokens: int
    load_seconds: float
    seconds: float  # the load included


class EmbeddingFields(ModelBody):
    dimensions: int | None = Field(default=None, ge=1)
    truncate: bool = False

    @abstractmethod
    def inputs(self) -> Sequence[Input]: ...

    @abstractmethod
    def result(self, embedded: Embedded) -> Json: ...


class OpenAIBody(EmbeddingFields):
    input: StrictStr | list[StrictStr] | list[StrictInt] | list[list[StrictInt]] = Field(
        description="a text or a list of token ids, or a list of those"
    )
    encoding_format: Literal["float", "base64"] = "float"

    def inputs(self) -> Sequence[Input]:
        match self.input:
            case str() | [] | [int(), *_]:
                return [self.input]  # type: ignore[list-item]
        return self.input  # type: ignore[return-value]

    def result(self, embedded: Embedded) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(embedded.vectors)
        ]
        usage = {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}
        return {"object": "list", "model": embedded.model, "data": data, "usage": usage}

    def _encoded(self, vector: Floats) -> object:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class OllamaBody(EmbeddingFields):
    """With no input, it only loads the model."""

    input: StrictStr | list[StrictStr] = Field(default=[], description="a text, or a list of them")
    truncate: bool = True

    def inputs(self) -> Sequence[Input]:
        return [self.input] * bool(self.input) if isinstance(self.input, str) else self.input

    def result(self, embedded: Embedded) -> Json:
        return {
            "model": self.model if isinstance(self.model, str) else embedded.model,
            "embeddings": [vector.tolist() for vector in embedded.vectors],
            "total_duration": round(1e9 * embedded.seconds),
            "load_duration": round(1e9 * embedded.load_seconds),
            "prompt_eval_count": embedded.tokens,
        }


class OlderOllamaBody(EmbeddingFields):
    prompt: str = ""

    def inputs(self) -> Sequence[Input]:
        return [self.prompt] * bool(self.prompt)

    def result(self, embedded: Embedded) -> Json:
        return {"embedding": embedded.vectors[0].tolist() if embedded.vectors else []}


async def _embed(state: ServerState, body: EmbeddingFields) -> Response:
    if len(inputs := body.inputs()) > MAX_INPUTS:
        raise RequestError(f"'input' has {len(inputs)} texts. Send at most {MAX_INPUTS} at once.")
    if inputs and not (entry := await state.find(body.model)).embeds:
        raise no_pooling(entry.name)  # before the loaded model has made way for it
    began = time.monotonic()
    async with state.using(body.model, body.keep_alive) as runtime:
        waited = time.monotonic() - began
        jobs = await run_in_threadpool(_prepare, runtime, body, inputs)
        await _run(runtime, jobs)
    vectors = [job.pooler.embedding(body.dimensions) for job in jobs]
    tokens = sum(job.tokens for job in jobs)
    embedded = Embedded(runtime.name, vectors, tokens, waited, time.monotonic() - began)
    return await run_in_threadpool(lambda: json_response(body.result(embedded)))


def _prepare(
    runtime: Runtime, body: EmbeddingFields, inputs: Sequence[Input]
) -> list[EmbeddingJob]:
    if runtime.pooling and (body.dimensions or 0) > (most := len(runtime.pooling.norm.weight)):
        raise RequestError(f"'dimensions' is over this model's {most}. Lower it, or leave it out.")
    return [prepare_embedding(runtime, each, body.truncate) for each in inputs]


async def _run(runtime: Runtime, jobs: Sequence[EmbeddingJob]) -> None:
    """A few at a time, so that a large batch does not fill the queue."""
    ends = EventQueue[Iterable[Piece | Done]](asyncio.get_running_loop())
    handles: list[Handle] = []
    done = 0
    try:
        while done < len(jobs):
            for each in jobs[len(handles) : done + runtime.plan.engine.parallel]:
                handles.append(runtime.submit(each.job, lambda text, _: ends.put(text)))
            for event in (event for text in await ends.take() for event in text):
                if isinstance(event, Done):
                    if error := ErrorInfo.of_done(event):
                        raise HTTPException(error.status, error.message)
                    done += 1
    finally:
        for handle in handles:
            handle.cancel()


def add_routes(routes: Routes) -> None:
    async def embed(body: EmbeddingFields) -> Response:
        return CancellableResponse(routes.state, partial(_embed, routes.state, body))

    routes.post("/v1/embeddings /embeddings", OpenAIBody, embed)
    routes.post("/api/embed", OllamaBody, embed)
    routes.post("/api/embeddings", OlderOllamaBody, embed)
