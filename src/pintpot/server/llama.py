"""llama-server's own dialect: /completion, /tokenize, /detokenize, /health and /props."""

from collections.abc import Iterator, Sequence
from dataclasses import fields

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, StrictInt
from starlette.concurrency import run_in_threadpool

from pintpot.chat import Tokenizer
from pintpot.engine.request import Sampling
from pintpot.runtime import Done, Job, Piece, Runtime
from pintpot.server import report
from pintpot.server.exchange import Reply, Service
from pintpot.server.fields import GenerationFields, RawPrompt, TopCount
from pintpot.server.wire import Json, json_response, read_body


class CompletionBody(GenerationFields):
    prompt: RawPrompt
    n_probs: TopCount = 0
    return_tokens: bool = False

    def prepare(self, runtime: Runtime) -> tuple[Job, Reply]:
        job = self.job(runtime, self.prompt, self.n_probs)
        return job, CompletionReply(runtime, self, job)


class CompletionReply:
    def __init__(self, runtime: Runtime, body: CompletionBody, job: Job) -> None:
        self._runtime = runtime
        self._body = body
        self._job = job
        self._predicted = 0

    def whole(self, pieces: Sequence[Piece], done: Done) -> Json:
        return self._text(pieces, self._body.return_tokens) | self._summary(done)

    def opening(self) -> Iterator[Json]:
        yield from ()

    def piece(self, piece: Piece) -> Iterator[Json]:
        self._predicted += piece.token is not None
        yield self._text([piece], with_ids=True) | {
            "stop": False,
            "tokens_predicted": self._predicted,
            "tokens_evaluated": len(self._job.request.prompt),
        }

    def closing(self, done: Done) -> Iterator[Json]:
        yield self._text([], with_ids=False) | self._summary(done)

    def _text(self, pieces: Sequence[Piece], with_ids: bool) -> Json:
        result = {
            "index": 0,
            "id_slot": -1,
            "content": "".join(piece.content for piece in pieces),
            "tokens": [piece.token.id for piece in pieces if piece.token and with_ids],
        }
        if entries := report.logprobs(pieces, self._runtime.tokenizer, self._body.n_probs):
            result["completion_probabilities"] = entries
        return result

    def _summary(self, done: Done) -> Json:
        finish, request = done.finish, self._job.request
        stop_type = "word" if done.stop_string else "eos" if finish.reason == "stop" else "limit"
        return {
            "stop": True,
            "model": self._runtime.name,
            "tokens_predicted": finish.generated_tokens,
            "tokens_evaluated": finish.prompt_tokens,
            "tokens_cached": finish.prompt_tokens + max(finish.generated_tokens - 1, 0),
            "generation_settings": _params(request.sampling)
            | {
                "n_predict": -1 if request.max_tokens is None else request.max_tokens,
                "stop": list(self._job.stop),
                "ignore_eos": self._body.ignore_eos,
                "n_probs": self._body.n_probs,
            },
            "truncated": stop_type == "limit" and finish.generated_tokens != request.max_tokens,
            "stop_type": stop_type,
            "stopping_word": done.stop_string or "",
            "timings": report.timings(finish),
        }


class TokenizeBody(BaseModel):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, tokenizer: Tokenizer) -> Response:
        tokens = tokenizer.encode(self.content, special=self.parse_special)
        if self.add_special:
            tokens = tokenizer.with_start(tokens)
        if not self.with_pieces:
            return json_response({"tokens": tokens})
        return json_response({"tokens": [{"id": t, "piece": _piece(t, tokenizer)} for t in tokens]})


class DetokenizeBody(BaseModel):
    tokens: list[StrictInt] = []


def _piece(token: int, tokenizer: Tokenizer) -> str | list[int]:
    data = tokenizer.token_bytes(token, special=True)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _params(sampling: Sampling) -> Json:
    return {f.name: getattr(sampling, f.name) for f in fields(sampling) if f.name != "logit_bias"}


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    runtime = service.runtime

    @router.post("/completion")
    @router.post("/completions")
    async def completion(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return await service.answer(lambda: body.prepare(runtime), body.stream)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody)
        return await run_in_threadpool(body.answer, runtime.tokenizer)

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody)
        content = await run_in_threadpool(runtime.tokenizer.decode, body.tokens)
        return json_response({"content": content})

    @router.api_route("/health", methods=["GET", "HEAD"])  # `wget --spider` in a health check
    @router.api_route("/v1/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @router.get("/props")
    async def props() -> Response:
        defaults = {"n_ctx": runtime.ctx_size, "params": _params(runtime.sampling("raw", {}))}
        return json_response(
            {
                "default_generation_settings": defaults,
                "total_slots": runtime.settings.parallel,
                "model_alias": runtime.name,
                "model_path": str(runtime.checkpoint.path),
                "modalities": {"vision": False, "audio": False},
                "chat_template": runtime.template.source,
                "bos_token": runtime.tokenizer.bos_text,
                "eos_token": runtime.tokenizer.eos_text,
            }
        )

    return router
