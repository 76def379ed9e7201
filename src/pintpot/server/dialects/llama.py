"""llama-server's own dialect: /completion, /tokenize and /detokenize."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from pydantic import Field, StrictInt

from pintpot.chat import Tokenizer
from pintpot.engine.request import Sampling
from pintpot.runtime import Done, Piece, PreparedRequest, Runtime
from pintpot.server.dialects.common import results
from pintpot.server.dialects.common.compat_fields import refuse
from pintpot.server.dialects.common.fields import GenerationFields, RawPrompt, TopCount, raw_prompts
from pintpot.server.http.json_io import Json, RequestModel
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import ResponseBuilder, ServerState


class CompletionBody(GenerationFields):
    prompt: RawPrompt
    n_probs: TopCount = 0
    return_tokens: bool = False
    image_data: Any = None

    def prepare(self, state: ServerState) -> ResponseBuilder:
        refuse("image_data", bool(self.image_data), "Send images to /v1/chat/completions")
        jobs = self.jobs(state, raw_prompts(self.prompt), self.n_probs)
        return CompletionBuilder(state.runtime, self, jobs)


class CompletionBuilder(ResponseBuilder):
    def __init__(
        self, runtime: Runtime, body: CompletionBody, jobs: Sequence[PreparedRequest]
    ) -> None:
        self.jobs = jobs
        self._runtime = runtime
        self._body = body
        self._predicted = [0] * len(jobs)

    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> object:
        choices = [
            self._text(i, pieces[i], self._body.return_tokens) | self._summary(self.jobs[i], done)
            for i, done in enumerate(dones)
        ]
        return choices if len(choices) > 1 else choices[0]

    def on_piece(self, choice: int, piece: Piece) -> Iterator[Json]:
        self._predicted[choice] += piece.token is not None
        yield self._text(choice, [piece], with_ids=True) | {
            "stop": False,
            "tokens_predicted": self._predicted[choice],
            "tokens_evaluated": len(self.jobs[choice].request.prompt),
        }

    def on_done(self, choice: int, done: Done) -> Iterator[Json]:
        yield self._text(choice, [], with_ids=False) | self._summary(self.jobs[choice], done)

    def _text(self, choice: int, pieces: Sequence[Piece], with_ids: bool) -> Json:
        result = {
            "index": choice,
            "id_slot": -1,
            "content": "".join(piece.content for piece in pieces),
            "tokens": [piece.token.id for piece in pieces if piece.token and with_ids],
        }
        if entries := results.logprobs(pieces, self._runtime.tokenizer, self._body.n_probs):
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
            "timings": results.timings(finish),
        }


class TokenizeBody(RequestModel):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def encode(self, tokenizer: Tokenizer) -> Sequence[int | Json]:
        tokens = tokenizer.encode(self.content, special=self.parse_special)
        if self.add_special:
            tokens = tokenizer.with_start(tokens)
        return [_with_piece(token, tokenizer) for token in tokens] if self.with_pieces else tokens


class DetokenizeBody(RequestModel):
    tokens: list[StrictInt] = Field(default=[])


def _with_piece(token: int, tokenizer: Tokenizer) -> Json:
    data = tokenizer.token_bytes(token, special=True)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


def sampling_params(sampling: Sampling) -> Json:
    return {f.name: getattr(sampling, f.name) for f in fields(sampling) if f.name != "logit_bias"}


def add_routes(routes: Routes) -> None:
    tokenizer = routes.state.runtime.tokenizer
    routes.generate("/completion /completions", CompletionBody)
    routes.compute("/tokenize", TokenizeBody, lambda body: {"tokens": body.encode(tokenizer)})
    routes.compute("/detokenize", DetokenizeBody, lambda b: {"content": tokenizer.decode(b.tokens)})
