"""Other servers' fields for a format or a limit. Each is obeyed or refused, and never ignored.

Those that only have another name here are aliases, in `fields.py` and `chat_fields.py`.
"""

import json
import re
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from pintpot.chat.grammar.rules import literal, regex_terminal
from pintpot.errors import RequestError
from pintpot.server.http.json_io import Json, RequestModel

_BAN = "Ban tokens with 'logit_bias'"
_NO_FORMAT = "Use 'response_format' or 'grammar'"
_NO_TIME = "Set 'max_tokens', or hang up when the time is over"
# For each, the values that ask for nothing, and what to do instead.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "min_tokens": ((0,), "Set 'ignore_eos' and 'max_tokens'"),
    "min_new_tokens": ((0,), "Set 'ignore_eos' and 'max_tokens'"),
    "stop_token_ids": (([],), "Put their text in 'stop'"),
    "stop_regex": (([], ""), "Put plain strings in 'stop'"),
    "include_stop_str_in_output": ((False,), "Add the string to the answer yourself"),
    "no_stop_trim": ((False,), "Add the string to the answer yourself"),
    "bad_words": (([],), _BAN),
    "banned_strings": (([],), _BAN),
    "allowed_token_ids": ((), "Name them in a 'grammar', as in root ::= <[1,2,3]>*"),
    "truncate_prompt_tokens": ((), "Shorten the prompt yourself"),
    "prompt_logprobs": ((), "Send 'echo' and 'logprobs' to /v1/completions"),
    "structural_tag": ((), _NO_FORMAT),
    "guided_whitespace_pattern": ((), _NO_FORMAT),
    "grammar_lazy": ((False,), "Write the text that may come first into the 'grammar'"),
    "n_indent": ((0,), "Put the less indented line in 'stop'"),
    "t_max_predict_ms": ((0, -1), _NO_TIME),
    "t_max_prompt_ms": ((0, -1), _NO_TIME),
    "lora": (([],), "Merge the adapter into the model's file"),
    "lora_path": (([], ""), "Merge the adapter into the model's file"),
    "modalities": (([], ["text"]), "It writes only text"),
}


class StructuredOutputs(RequestModel):
    """vLLM's. At most one may be given."""

    schema_: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_known(cls, value: Any) -> Any:
        known = {"json", "json_object", "regex", "choice", "grammar"}
        for name, given in value.items() if isinstance(value, dict) else ():
            if given and name not in known and name != "disable_fallback":
                raise ValueError(f"pintpot does not support {name!r:.40}. {_NO_FORMAT}")
        return value

    def schemas(self) -> list[Json]:
        return [*map(_schema, _given(self.schema_)), *[{"type": "object"}] * self.json_object]

    def grammars(self) -> list[str]:
        return [
            *_given(self.grammar or None),
            *(f"start: {regex_terminal(_unanchored(each))}" for each in _given(self.regex)),
            *(f"start: {' | '.join(map(literal, each))}" for each in _given(self.choice)),
        ]


class OllamaOptions(RequestModel):
    num_predict: int | None = Field(default=None, ge=-2)
    stop: list[str] = Field(default=[])


class CompatFields(RequestModel):
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    guided_json: Json | str | None = Field(default=None, description="a JSON schema")
    guided_regex: str | None = Field(None, validation_alias=AliasChoices("guided_regex", "regex"))
    guided_choice: list[str] | None = Field(default=None, min_length=1)
    guided_grammar: str | None = Field(
        None, validation_alias=AliasChoices("guided_grammar", "ebnf")
    )
    format: Json | str = Field(default="", description='a JSON schema, or "json"')  # Ollama's
    options: OllamaOptions = Field(default_factory=OllamaOptions)

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, value: Any) -> Any:
        given = _REFUSED.keys() & value if isinstance(value, dict) else set()
        for name in given - cls.model_fields.keys():  # a route may take one after all
            harmless, instead = _REFUSED[name]
            refuse(name, value[name] is not None and value[name] not in harmless, instead)
        return value

    def compat_formats(self) -> tuple[list[Json], list[str]]:
        """The schemas and the grammars that these fields ask for."""
        older = StructuredOutputs.model_construct(
            schema_=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        ollama = self.format
        refuse("format", isinstance(ollama, str) and ollama not in ("", "json", "text"), _NO_FORMAT)
        schemas = (
            [ollama] if isinstance(ollama, dict) else [{"type": "object"}] * (ollama == "json")
        )
        schemas += self.structured_outputs.schemas() + older.schemas()
        return schemas, self.structured_outputs.grammars() + older.grammars()


def refuse(name: str, given: bool, instead: str) -> None:
    if given:
        raise RequestError(f"pintpot does not support this value of '{name}'. {instead}.")


def _given(value: Any) -> list[Any]:
    return [] if value is None else [value]


def _schema(given: Json | str) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise RequestError("The JSON schema is a string that is not valid JSON.") from None


def _unanchored(regex: str) -> str:
    """It must match the whole answer, so its anchors say nothing."""
    return re.sub(r"^\^|(?<!\\)\$$", "", regex)
