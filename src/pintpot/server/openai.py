"""OpenAI's dialect: chat completions, completions and the list of models."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from pintpot.chat import Conversation
from pintpot.runtime import Done, Job, Piece, Runtime
from pintpot.server import report
from pintpot.server.exchange import Reply, Service
from pintpot.server.fields import GenerationFields, RawPrompt, TopCount, refuse
from pintpot.server.wire import Json, json_response, read_body


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class OpenAIFields(GenerationFields):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChatBody(OpenAIFields):
    messages: list[Any]
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = Field("auto", description="'auto' or 'none'")
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def prepare(self, runtime: Runtime) -> tuple[Job, Reply]:
        refuse("tool_choice", self.tool_choice not in ("auto", "none"), "Use 'auto' or 'none'")
        switches = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        tools = self.tools if self.tool_choice == "auto" else []
        conversation = Conversation(self.messages, tools, switches | self.chat_template_kwargs)
        top = self.top_logprobs if self.logprobs or self.top_logprobs else None
        reply = ChatReply(runtime, self, top)
        return self.job(runtime, conversation, reply.logprobs_needed), reply


class CompletionBody(OpenAIFields):
    prompt: RawPrompt
    logprobs: TopCount | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int = 1

    def prepare(self, runtime: Runtime) -> tuple[Job, Reply]:
        refuse("echo", self.echo, "Put the prompt before the answer yourself")
        refuse("suffix", bool(self.suffix), "Put the model's fill-in tokens in the prompt")
        refuse("best_of", self.best_of != 1, "Send one request for each candidate")
        reply = CompletionReply(runtime, self, self.logprobs)
        return self.job(runtime, self.prompt, reply.logprobs_needed), reply


class _OpenAIReply(ABC):
    """The envelope around the one choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, runtime: Runtime, body: OpenAIFields, top: int | None) -> None:
        """`top` is how many rivals to list beside each log-probability; None reports none."""
        self._tokenizer = runtime.tokenizer
        self._include_usage = body.stream_options.include_usage
        self._top = top
        self.logprobs_needed = 0 if top is None else max(top, 1)
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": runtime.name,
        }

    @abstractmethod
    def _text(self, content: str, reasoning: str, whole: bool) -> Json:
        """The choice's fields that hold text."""

    @abstractmethod
    def _logprobs(self, entries: list[Json]) -> Json: ...

    def whole(self, pieces: Sequence[Piece], done: Done) -> Json:
        figures = {"usage": report.usage(done.finish), "timings": report.timings(done.finish)}
        return self._choice(pieces, done.finish.reason, whole=True) | figures

    def opening(self) -> Iterator[Json]:
        yield from ()

    def piece(self, piece: Piece) -> Iterator[Json]:
        if piece.content or piece.reasoning or self._top is not None:
            yield self._choice([piece])

    def closing(self, done: Done) -> Iterator[Json | str]:
        yield self._choice([], done.finish.reason) | {"timings": report.timings(done.finish)}
        if self._include_usage:
            yield self._head | {"choices": [], "usage": report.usage(done.finish)}
        yield "[DONE]"

    def _choice(
        self, pieces: Sequence[Piece], reason: str | None = None, whole: bool = False
    ) -> Json:
        content = "".join(piece.content for piece in pieces)
        reasoning = "".join(piece.reasoning for piece in pieces)
        logprobs = None
        if self._top is not None and pieces:
            logprobs = self._logprobs(report.logprobs(pieces, self._tokenizer, self._top))
        choice = {"index": 0, **self._text(content, reasoning, whole)}
        return self._head | {"choices": [choice | {"logprobs": logprobs, "finish_reason": reason}]}


class ChatReply(_OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        chunk = self._choice([])
        chunk["choices"][0]["delta"] = {"role": "assistant", "content": ""}
        yield chunk

    def _text(self, content: str, reasoning: str, whole: bool) -> Json:
        thought = {"reasoning_content": reasoning} if reasoning else {}
        if whole:
            return {"message": {"role": "assistant", "content": content, **thought}}
        return {"delta": thought | ({"content": content} if content else {})}

    def _logprobs(self, entries: list[Json]) -> Json:
        return {"content": entries}


class CompletionReply(_OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _text(self, content: str, reasoning: str, whole: bool) -> Json:
        return {"text": content}

    def _logprobs(self, entries: list[Json]) -> Json:
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {rival["token"]: rival["logprob"] for rival in reversed(entry["top_logprobs"])}
                for entry in entries
            ],
        }


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    runtime = service.runtime
    model = {
        "id": runtime.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "pintpot",
        "max_model_len": runtime.ctx_size,  # where vLLM's clients look for the window
        "meta": {"n_ctx": runtime.ctx_size, "n_vocab": runtime.tokenizer.vocab_size},
    }

    @router.post("/v1/chat/completions")
    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        return await service.answer(lambda: body.prepare(runtime), body.stream)

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return await service.answer(lambda: body.prepare(runtime), body.stream)

    @router.get("/v1/models")
    @router.get("/models")
    async def models() -> Response:
        names = [{"name": runtime.name, "model": runtime.name}]  # Codex looks for this array
        return json_response({"object": "list", "data": [model], "models": names})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Any name means the one model, as it does in a request."""
        return json_response(model) if name else await models()

    return router
