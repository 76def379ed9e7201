"""The request fields that all dialects share. llama-server accepts them on every route."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from pintpot.chat import Conversation, Tokenizer
from pintpot.errors import RequestError
from pintpot.runtime import SAMPLING_NAMES, TextRequest

MAX_STOP_STRINGS = 64

Count = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is no limit
TopCount = Annotated[int, Field(ge=0, lt=2**31)]
RawPrompt = StrictStr | list[StrictInt | StrictStr] | list[list[StrictInt]]
_Bias = Literal[False] | float  # false bans the token


class GenerationFields(BaseModel):
    """Unknown fields are ignored. The engine checks the ranges of the sampling values."""

    model_config = ConfigDict(allow_inf_nan=False)

    stream: bool = False
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    n_predict: Count | None = None
    stop: str | list[str] = []
    ignore_eos: bool = False
    cache_prompt: bool = True

    temperature: float | None = None
    top_k: Count | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Count | None = None
    seed: int | None = None
    logit_bias: dict[str, _Bias] | list[tuple[int | str, _Bias]] | None = None

    # Known so that they can be refused: ignoring one would give another answer than was asked for.
    n: int = 1
    response_format: dict[str, Any] = {}
    json_schema: Any = None
    grammar: str = ""

    def text_request(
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
            None if limit == -1 else limit,
            stop,
            self.ignore_eos,
            min(top_logprobs, tokenizer.vocab_size),
            self.cache_prompt,
        )

    def _sampling(self, tokenizer: Tokenizer) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in SAMPLING_NAMES}
        if self.logit_bias is not None:
            pairs = (
                self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias
            )
            chosen["logit_bias"] = {
                token: -math.inf if bias is False else bias
                for key, bias in pairs
                for token in _biased_tokens(key, tokenizer)
            }
        return {name: value for name, value in chosen.items() if value is not None}


def refuse(name: str, asked: bool, instead: str) -> None:
    if asked:
        raise RequestError(f"pintpot does not support this value of '{name}'. {instead}.")


def _biased_tokens(key: int | str, tokenizer: Tokenizer) -> list[int]:
    """An id, or as in llama-server any text, which stands for all of its tokens."""
    try:
        return [int(key)]
    except ValueError:
        return tokenizer.encode(str(key), special=False)


def _one_prompt(prompt: list[Any]) -> list[int | str]:
    """A list that holds any id is one prompt; any other is a batch."""
    if not prompt or any(isinstance(part, int) for part in prompt):
        return prompt
    refuse("prompt", len(prompt) > 1, "Send one request for each prompt")
    return prompt[0] if isinstance(prompt[0], list) else prompt
