"""The request fields that all dialects share. llama-server accepts them on every route."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    model_validator,
)

from pintpot.chat import Conversation, Tokenizer
from pintpot.chat.schemas import is_only_a_wrapper, unwrapped
from pintpot.errors import RequestError
from pintpot.runtime import SAMPLING_NAMES, PreparedRequest, Runtime, TextRequest
from pintpot.server.dialects.common.compat_fields import CompatFields
from pintpot.server.http.json_io import Json, RequestModel
from pintpot.server.serving import GenerationBody, ServerState

MAX_CHOICES = 64
MAX_STOP_STRINGS = 64
# An answer's log-probabilities wait in memory, at some hundreds of bytes each.
MAX_LOGPROBS = 1 << 22
ALWAYS_ALLOWED_TOP = 20  # OpenAI's limit

# Clients send the largest number that they have, to mean no limit.
_CAPPED = AfterValidator(lambda count: min(count, 2**31 - 1))
Count = Annotated[int, Field(ge=-1), _CAPPED]  # -1 is no limit
TopCount = Annotated[int, Field(ge=0), _CAPPED]
# A field with several forms has a description, which its error message quotes.
RawPrompt = Annotated[
    StrictStr | list[StrictInt | StrictStr] | list[list[StrictInt]],
    Field(description="text, or a list of token ids and text"),
]
Prompt = Conversation | str | Sequence[int | str]
_Bias = StrictBool | float  # false bans the token; Literal[False] would take 0 for it
_ID = re.compile(r"-?[0-9]{1,20}")


class Format(RequestModel):
    """The answer's form. Chat wraps the schema in `json_schema`, and the other dialects do not."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: Json | None = None
    body: Json | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _has_a_type(cls, value: Any) -> Any:
        known = {"type", "json_schema", "schema"}
        if isinstance(value, dict) and value and known.isdisjoint(value):
            raise ValueError("it needs a type: text, json_object or json_schema")
        return value

    @model_validator(mode="after")
    def _has_its_schema(self) -> "Format":
        if self.type == "json_schema" and self.wanted() is None:
            raise ValueError("the type json_schema needs a schema")
        return self

    def wanted(self) -> Json | None:
        schema = self.body
        if self.json_schema is not None and not is_only_a_wrapper(self.json_schema):
            schema = unwrapped(self.json_schema)
        if self.type == "json_object":
            return schema or {"type": "object"}
        return None if self.type == "text" else schema


class TextOptions(RequestModel):
    format: Format | None = None


class GenerationFields(GenerationBody, CompatFields):
    """The engine checks the ranges of the sampling values."""

    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_new_tokens", "max_tokens_to_sample")
    )
    n_predict: Annotated[int, Field(ge=-2)] | None = None  # -2: until the context is full
    stop: str | list[str] = Field(default=[], description="a string, or a list of strings")
    stop_sequences: list[str] = Field(default=[])
    ignore_eos: bool = False
    cache_prompt: bool = True

    temperature: float | None = None
    top_k: Count | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: Count | None = None
    seed: int | None = None
    logit_bias: dict[str, _Bias] | list[tuple[StrictInt | str, _Bias]] | None = Field(
        None, description='{"id": bias} or [[id or text, bias]], each bias a number or false'
    )

    n: int = Field(default=1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    response_format: Format = Field(default_factory=Format)
    json_schema: Json | None = None
    grammar: str = ""

    def jobs(
        self, state: ServerState, prompts: Sequence[Prompt], top_logprobs: int = 0
    ) -> list[PreparedRequest]:
        """The prepared requests: `n` for each prompt."""
        runtime, count = state.runtime, self.n * len(prompts)
        most = min(MAX_CHOICES, runtime.plan.engine.parallel + runtime.plan.engine.max_queue)
        if count > most:
            raise RequestError(
                f"This asks for {count} choices, over the limit of {most}. Lower 'n', or send "
                "fewer prompts."
            )
        prepared = [runtime.prepare(self._text_request(state, p, top_logprobs)) for p in prompts]
        top = prepared[0].request.top_logprobs
        tokens = self.n * sum(_longest_answer(job, runtime) for job in prepared)
        tokens += self.n * sum(len(j.request.prompt) for j in prepared if j.request.scores_prompt)
        if top > (ALWAYS_ALLOWED_TOP if count == 1 else 0) and top * tokens > MAX_LOGPROBS:
            raise RequestError(
                f"{top} log-probabilities for each of {tokens} tokens would take too much memory. "
                f"Ask for fewer, or set max_tokens to {MAX_LOGPROBS // top // count} or less."
            )
        return [_reseeded(job, choice) for job in prepared for choice in range(self.n)]

    def _text_request(self, state: ServerState, prompt: Prompt, top_logprobs: int) -> TextRequest:
        tokenizer = state.runtime.tokenizer
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        stop = [*stop, *self.stop_sequences, *self.options.stop]
        if len(stop) > MAX_STOP_STRINGS:
            raise RequestError(f"'stop' has {len(stop)} strings. Send at most {MAX_STOP_STRINGS}.")
        limits = [self.max_completion_tokens, self.max_output_tokens, self.max_tokens]
        limits += [self.n_predict, self.options.num_predict]
        limit = next((limit for limit in limits if limit is not None), -1)
        caps = [each for each in (limit, state.max_tokens) if each is not None and each >= 0]
        schemas, grammars = self.compat_formats()
        schemas += [each for each in self._answer_schemas() if each is not None]
        grammars += [self.grammar] * bool(self.grammar)
        if any(each != given[0] for given in (schemas, grammars) for each in given):
            raise RequestError("The request asks for two different formats. Keep one of them.")
        return TextRequest(
            prompt,
            self._sampling(tokenizer),
            min(caps, default=None),
            stop,
            self.ignore_eos,
            min(top_logprobs, tokenizer.vocab_size),
            self.cache_prompt,
            json_schema=next(iter(schemas), None),
            grammar=next(iter(grammars), ""),
        )

    def _answer_schemas(self) -> list[Json | None]:
        """A schema of its own says more than a response_format of the type json_object."""
        wanted = self.response_format.wanted()
        if self.json_schema is not None and wanted == {"type": "object"}:
            wanted = None
        return [self.json_schema and unwrapped(self.json_schema), wanted]

    def _sampling(self, tokenizer: Tokenizer) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in SAMPLING_NAMES}
        if self.logit_bias is not None:
            chosen["logit_bias"] = _biases(self.logit_bias, tokenizer)
        return {name: value for name, value in chosen.items() if value is not None}


def _biases(
    given: dict[str, _Bias] | list[tuple[int | str, _Bias]], tokenizer: Tokenizer
) -> dict[int, float]:
    """As in llama-server, text stands for all of its tokens. Only an object spells ids as text."""
    if isinstance(given, dict):
        given = [(int(key) if _ID.fullmatch(key) else key, bias) for key, bias in given.items()]
    if any(bias is True for _, bias in given):
        raise RequestError("A bias in 'logit_bias' is a number, or false to ban, but not true.")
    return {
        token: -math.inf if bias is False else bias
        for key, bias in given
        for token in ([key] if isinstance(key, int) else tokenizer.encode(key, special=False))
    }


def raw_prompts(prompt: str | list[Any]) -> Sequence[Prompt]:
    """A list that holds any id is one prompt; any other is a batch."""
    if isinstance(prompt, str) or not prompt or any(isinstance(part, int) for part in prompt):
        return [prompt]
    return prompt


def _longest_answer(job: PreparedRequest, runtime: Runtime) -> int:
    limit = job.request.max_tokens
    if runtime.plan.engine.context_shift:  # the context sets no limit, so take it for a typical one
        return runtime.ctx_size if limit is None else limit
    room = max(runtime.ctx_size - len(job.request.prompt), 0)
    return room if limit is None else min(room, limit)


def _reseeded(job: PreparedRequest, choice: int) -> PreparedRequest:
    """With one seed, the choices would all be the same."""
    sampling = job.request.sampling
    if not choice or sampling.seed is None:
        return job
    request = replace(job.request, sampling=replace(sampling, seed=sampling.seed + choice))
    return replace(job, request=request)
