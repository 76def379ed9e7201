"""The request fields that all dialects share. llama-server accepts them on every route."""

import math
import re
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr

from pintpot.chat import Conversation, Tokenizer
from pintpot.errors import RequestError
from pintpot.runtime import SAMPLING_NAMES, Job, Runtime, TextRequest

MAX_STOP_STRINGS = 64
# An answer's log-probabilities wait in memory, at some hundreds of bytes each.
MAX_LOGPROBS = 1 << 22
ALWAYS_ALLOWED_TOP = 20  # OpenAI's limit

Count = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is no limit
TopCount = Annotated[int, Field(ge=0, lt=2**31)]
# A field with several forms has a description, which its error message quotes.
RawPrompt = Annotated[
    StrictStr | list[StrictInt | StrictStr] | list[list[StrictInt]],
    Field(description="text, or a list of token ids and text"),
]
_Bias = StrictBool | float  # false bans the token; Literal[False] would take 0 for it
_ID = re.compile(r"-?[0-9]{1,20}")


class GenerationFields(BaseModel):
    """Unknown fields are ignored. The engine checks the ranges of the sampling values."""

    model_config = ConfigDict(allow_inf_nan=False)

    stream: bool = False
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    n_predict: Annotated[int, Field(ge=-2, lt=2**31)] | None = None  # -2: until the context is full
    stop: str | list[str] = Field([], description="a string, or a list of strings")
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

    # Known so that they can be refused: ignoring one would give another answer than was asked for.
    n: int = 1
    response_format: dict[str, Any] = {}
    json_schema: Any = None
    grammar: str = ""

    def job(self, runtime: Runtime, prompt: Conversation | RawPrompt, top_logprobs: int) -> Job:
        job = runtime.prepare(self._text_request(prompt, runtime.tokenizer, top_logprobs))
        top, limit = job.request.top_logprobs, job.request.max_tokens
        room = runtime.ctx_size - len(job.request.prompt)
        tokens = room if limit is None else min(room, limit)
        if top > ALWAYS_ALLOWED_TOP and top * tokens > MAX_LOGPROBS:
            raise RequestError(
                f"{top} log-probabilities for each of {tokens} tokens would take too much memory. "
                f"Ask for fewer, or set max_tokens to {MAX_LOGPROBS // top} or less."
            )
        return job

    def _text_request(
        self, prompt: Conversation | RawPrompt, tokenizer: Tokenizer, top_logprobs: int
    ) -> TextRequest:
        refuse("n", self.n != 1, "Send one request for each choice")
        in_prompt = "Ask for the format in the prompt"
        refuse("response_format", self.response_format.get("type", "text") != "text", in_prompt)
        refuse("json_schema", self.json_schema is not None, in_prompt)
        refuse("grammar", bool(self.grammar), in_prompt)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stop) > MAX_STOP_STRINGS:
            raise RequestError(f"'stop' has {len(stop)} strings. Send at most {MAX_STOP_STRINGS}.")
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        limit = next((limit for limit in limits if limit is not None), -1)
        return TextRequest(
            prompt if isinstance(prompt, Conversation | str) else _one_prompt(prompt),
            self._sampling(tokenizer),
            None if limit < 0 else limit,
            stop,
            self.ignore_eos,
            min(top_logprobs, tokenizer.vocab_size),
            self.cache_prompt,
        )

    def _sampling(self, tokenizer: Tokenizer) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in SAMPLING_NAMES}
        if self.logit_bias is not None:
            chosen["logit_bias"] = _biases(self.logit_bias, tokenizer)
        return {name: value for name, value in chosen.items() if value is not None}


def refuse(name: str, asked: bool, instead: str) -> None:
    if asked:
        raise RequestError(f"pintpot does not support this value of '{name}'. {instead}.")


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


def _one_prompt(prompt: list[Any]) -> list[int | str]:
    """A list that holds any id is one prompt; any other is a batch."""
    if not prompt or any(isinstance(part, int) for part in prompt):
        return prompt
    refuse("prompt", len(prompt) > 1, "Send one request for each prompt")
    return prompt[0] if isinstance(prompt[0], list) else prompt
