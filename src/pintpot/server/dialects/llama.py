"""llama-server's own dialect: /completion, /tokenize and /detokenize."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from fastapi import Response
from pydantic import Field, StrictInt
from starlette.concurrency import run_in_threadpool

from pintpot.chat import Tokenizer
from pintpot.engine.request import Sampling
from pintpot.runtime import Done, Piece, PreparedRequest, Runtime
from pintpot.server.dialects.fields import GenerationFields, RawPrompt, TopCount, raw_prompts
from pintpot.server.dialects.foreign_fields import refuse
from pintpot.server.dialects.routing import Routes
from pintpot.server.http import report
from pintpot.server.http.exchange import Reply, Service
from pintpot.server.http.wire import Json, WireModel, json_response


class CompletionBody(GenerationFields):
    prompt: RawPrompt
    n_probs: TopCount = 0
    return_tokens: bool = False
    image_data: Any = None

    def reply(self, service: Service) -> Reply:
        refuse("image_data", bool(self.image_data), "Send images to /v1/chat/completions")
        jobs = self.jobs(service, raw_prompts(self.prompt), self.n_probs)
        return CompletionReply(service.runtime, self, jobs)


class CompletionReply(Reply):
    def __init__(
        self, runtime: Runtime, body: CompletionBody, jobs: Sequence[PreparedRequest]
    ) -> None:
        self.jobs = jobs
        self._runtime = runtime
        self._body = body
        self._predicted = [0] * len(jobs)

    def whole(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> object:
        results = [
            self._text(i, pieces[i], self._body.return_tokens) | self._summary(self.jobs[i], done)
            for i, done in enumerate(dones)
        ]
        return results if len(results) > 1 else results[0]

    def piece(self, choice: int, piece: Piece) -> Iterator[Json]:
        self._predicted[choice] += piece.token is not None
        yield self._text(choice, [piece], with_ids=True) | {
            "stop": False,
            "tokens_predicted": self._predicted[choice],
            "tokens_evaluated": len(self.jobs[choice].request.prompt),
        }

    def done(self, choice: int, done: Done) -> Iterator[Json]:
        yield self._text(choice, [], with_ids=False) | self._summary(self.jobs[choice], done)

    def _text(self, choice: int, pieces: Sequence[Piece], with_ids: bool) -> Json:
        result = {
            "index": choice,
            "id_slot": -1,
            "content": "".join(piece.content for piece in pieces),
            "tokens": [piece.token.id for piece in pieces if piece.token and with_ids],
        }
        if entries := report.logprobs(pieces, self._runtime.tokenizer, self._body.n_probs):
            result["completion_probabilities"] = entries
        return result

    def _summary(self, job: PreparedRequest, done: Done) -> Json:
        finish, request = done.finish, job.request
        stop_type = "word" if done.stop_string else "eos" if finish.reason == "stop" else "limit"
        at_max_tokens = finish.generated_tokens == request.max_tokens
        return {
            "stop": True,
            "model": self._runtime.name,
            "tokens_predicted": finish.generated_tokens,
            "tokens_evaluated": finish.prompt_tokens,
            "tokens_cached": finish.prompt_tokens + max(finish.generated_tokens - 1, 0),
            "generation_settings": sampling_params(request.sampling)
            | {
                "n_predict": -1 if request.max_tokens is None else request.max_tokens,
                "stop": list(job.stop),
                "ignore_eos": self._body.ignore_eos,
                "n_probs": self._body.n_probs,
            },
            "truncated": finish.truncated or (stop_type == "limit" and not at_max_tokens),
            "stop_type": stop_type,
            "stopping_word": done.stop_string or "",
            "timings": report.timings(finish),
        }


class TokenizeBody(WireModel):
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


class DetokenizeBody(WireModel):
    tokens: list[StrictInt] = Field(default=[])

    def answer(self, tokenizer: Tokenizer) -> Response:
        return json_response({"content": tokenizer.decode(self.tokens)})


def _piece(token: int, tokenizer: Tokenizer) -> str | list[int]:
    data = tokenizer.token_bytes(token, special=True)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def sampling_params(sampling: Sampling) -> Json:
    return {f.name: getattr(sampling, f.name) for f in fields(sampling) if f.name != "logit_bias"}


def add_routes(routes: Routes) -> None:
    async def convert(body: TokenizeBody | DetokenizeBody) -> Response:
        return await run_in_threadpool(body.answer, routes.service.runtime.tokenizer)

    routes.generate("/completion /completions", CompletionBody)
    routes.post("/tokenize", TokenizeBody, convert)
    routes.post("/detokenize", DetokenizeBody, convert)
