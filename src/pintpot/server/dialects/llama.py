"""llama-server's own dialect: /completion, /infill, /apply-template and the tokenizer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from pydantic import Field, StrictInt

from pintpot.chat import Tokenizer
from pintpot.chat.infill import Snippet, infill_prompt
from pintpot.chat.output.line_limits import LineLimits
from pintpot.engine.request import Sampling
from pintpot.runtime import Done, Piece, PreparedRequest, Progress, Runtime, TextRequest
from pintpot.server.dialects.common import results
from pintpot.server.dialects.common.compat_fields import refuse
from pintpot.server.dialects.common.fields import (
    Count,
    GenerationFields,
    Prompt,
    RawPrompt,
    TopCount,
    raw_prompts,
)
from pintpot.server.dialects.openai import ChatBody
from pintpot.server.http.json_io import Json, RequestModel
from pintpot.server.progress import prompt_progress
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import ModelBody, ResponseBuilder, ServerState

# llama-server's `infill` sampler keeps only tokens of probability 0.2 or more, with no penalties.
_NEAR_INFILL = {
    "temperature": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repeat_penalty": 1,
}


class CompletionBody(GenerationFields):
    prompt: RawPrompt
    n_probs: TopCount = 0
    return_tokens: bool = False
    response_fields: list[str] = Field(default=[], max_length=256)
    image_data: Any = None

    def prepare(self, state: ServerState) -> ResponseBuilder:
        refuse("image_data", bool(self.image_data), "Send images to /v1/chat/completions")
        jobs = self.jobs(state, self._prompts(state.runtime), self.n_probs)
        return CompletionBuilder(state.runtime, self, jobs)

    def _prompts(self, runtime: Runtime) -> Sequence[Prompt]:
        return raw_prompts(self.prompt)


class ExtraFile(RequestModel):
    filename: str = "tmp"
    text: str


class InfillBody(CompletionBody):
    input_prefix: str
    input_suffix: str
    prompt: str = ""  # the cursor's line, up to the cursor
    input_extra: list[ExtraFile] = Field(default=[])
    n_indent: TopCount = 0
    t_max_predict_ms: Count = -1
    t_max_prompt_ms: Any = None  # editors always send it, and llama-server ignores it too
    samplers: list[str] | str = Field(default=[], description="a list of names")

    def _prompts(self, runtime: Runtime) -> Sequence[Prompt]:
        snippets = [Snippet(each.filename, each.text) for each in self.input_extra]
        texts = self.input_prefix, self.input_suffix, self.prompt
        return [infill_prompt(runtime.tokenizer, runtime.ctx_size, *texts, snippets)]

    def _text_request(self, state: ServerState, prompt: Prompt, top_logprobs: int) -> TextRequest:
        request = super()._text_request(state, prompt, top_logprobs)
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else math.inf
        sampling = {**(_NEAR_INFILL if "infill" in self.samplers else {}), **request.sampling}
        return replace(request, sampling=sampling, line_limits=LineLimits(self.n_indent, seconds))


class CompletionBuilder(ResponseBuilder):
    def __init__(
        self, runtime: Runtime, body: CompletionBody, jobs: Sequence[PreparedRequest]
    ) -> None:
        self.jobs = jobs
        self._runtime = runtime
        self._body = body
        self._predicted = [0] * len(jobs)

    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> object:
        with_ids = self._body.return_tokens
        choices = [self._last(i, pieces[i], with_ids, done) for i, done in enumerate(dones)]
        return choices if len(choices) > 1 else choices[0]

    def on_progress(self, choice: int, progress: Progress) -> Iterator[Json]:
        yield self._partial(choice, []) | prompt_progress(progress)

    def on_piece(self, choice: int, piece: Piece) -> Iterator[Json]:
        self._predicted[choice] += piece.token is not None
        yield self._partial(choice, [piece])

    def on_done(self, choice: int, done: Done) -> Iterator[Json]:
        yield self._last(choice, [], False, done)

    def _partial(self, choice: int, pieces: Sequence[Piece]) -> Json:
        return self._text(choice, pieces, with_ids=True) | {
            "stop": False,
            "tokens_predicted": self._predicted[choice],
            "tokens_evaluated": len(self.jobs[choice].request.prompt),
        }

    def _last(self, choice: int, pieces: Sequence[Piece], with_ids: bool, done: Done) -> Json:
        result = self._text(choice, pieces, with_ids) | self._summary(self.jobs[choice], done)
        wanted = self._body.response_fields
        return {k: v for k, v in _by_path(result) if k in wanted} if wanted else result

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
        full = finish.prompt_tokens + finish.generated_tokens >= self._runtime.ctx_size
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
            "truncated": finish.truncated or (stop_type == "limit" and full and not at_max_tokens),
            "stop_type": stop_type,
            "stopping_word": done.stop_string or "",
            "timings": results.timings(finish),
        }


def _by_path(value: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every member at any depth, under a name such as timings/prompt_n."""
    for key, member in value.items():
        yield prefix + key, member
        if isinstance(member, dict):
            yield from _by_path(member, f"{prefix}{key}/")


class TokenizeBody(ModelBody):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def encode(self, runtime: Runtime) -> Json:
        tokenizer = runtime.tokenizer
        tokens = tokenizer.encode(self.content, special=self.parse_special)
        if self.add_special:
            tokens = tokenizer.with_start(tokens)
        return {"tokens": [_with_piece(t, tokenizer) if self.with_pieces else t for t in tokens]}


class DetokenizeBody(ModelBody):
    tokens: list[StrictInt] = Field(default=[])

    def decode(self, runtime: Runtime) -> Json:
        return {"content": runtime.tokenizer.decode(self.tokens)}


def _apply_template(body: ChatBody, runtime: Runtime) -> Json:
    return {"prompt": runtime.render(body.prompt())}


def _with_piece(token: int, tokenizer: Tokenizer) -> Json:
    data = tokenizer.token_bytes(token, special=True)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


def sampling_params(sampling: Sampling) -> Json:
    return {f.name: getattr(sampling, f.name) for f in fields(sampling) if f.name != "logit_bias"}


def add_routes(routes: Routes) -> None:
    routes.generate("/completion /completions", CompletionBody)
    routes.generate("/infill", InfillBody)
    routes.with_model("/apply-template", ChatBody, _apply_template)
    routes.with_model("/tokenize", TokenizeBody, TokenizeBody.encode)
    routes.with_model("/detokenize", DetokenizeBody, DetokenizeBody.decode)
