"""Ollama's requests for text: /api/chat and /api/generate."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, model_validator

from pintpot.chat.infill import infill_prompt
from pintpot.runtime import SAMPLING_NAMES, Runtime
from pintpot.server.dialects.common import results
from pintpot.server.dialects.common.chat_fields import ConversationFields
from pintpot.server.dialects.common.compat_fields import refuse
from pintpot.server.dialects.common.fields import Prompt, TopCount
from pintpot.server.dialects.common.tools import ToolChoice
from pintpot.server.dialects.ollama.response import NDJSON, Lines, OllamaBuilder, to_lines
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json, RequestModel
from pintpot.server.serving import Events, ResponseBuilder, ServerState


class OllamaMessage(RequestModel):
    role: str
    content: str = ""
    thinking: str | None = None
    images: list[str] = Field(default=[])  # base64, and never a URL or a path
    tool_calls: list[Any] = Field(default=[])
    tool_name: str | None = None
    tool_call_id: str | None = None

    def translated(self) -> Json:
        images = [{"type": "image", "data": data} for data in self.images]
        return {
            "role": self.role.lower(),
            "content": [*images, self.content],
            "reasoning_content": self.thinking,
            "tool_calls": self.tool_calls,
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }


class OllamaFields(ConversationFields):
    is_chat: ClassVar[bool]

    stream: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @model_validator(mode="before")
    @classmethod
    def _under_common_names(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        common: Json = {}
        if isinstance(options := value.get("options", {}), dict):
            common = {name: options.get(name) for name in SAMPLING_NAMES}
            # Open WebUI puts it beside the options. To Ollama, 0 is no limit.
            limit = options.get("num_predict", value.get("num_predict"))
            common["n_predict"] = -1 if limit == 0 else limit
        if isinstance(level := value.get("think"), str) and level not in ("", "none"):
            common["enable_thinking"] = True
        return value | {name: each for name, each in common.items() if each is not None}

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Such a request only loads or unloads its model."""

    @abstractmethod
    def _prompt(self, runtime: Runtime) -> Prompt: ...

    @cached_property
    def lines(self) -> Lines:
        return Lines(self.model if isinstance(self.model, str) else "", self.is_chat)

    def prepare(self, state: ServerState) -> ResponseBuilder:
        refuse("n", self.n != 1, "Use /v1/chat/completions for several choices")
        top = self.top_logprobs if self.logprobs or self.top_logprobs else None
        jobs = self.jobs(state, [self._prompt(state.runtime)], results.engine_top_logprobs(top))
        return OllamaBuilder(self.lines, jobs, state.runtime.tokenizer, top)

    def stream_type(self) -> str:
        return NDJSON

    def frame(self, events: Events) -> bytes:
        return to_lines(events)

    def while_waiting(self) -> Events:
        return [self.lines.line()]

    def on_early_error(self, error_info: ErrorInfo) -> Events:
        return [error_info.for_ollama()]


class ChatBody(OllamaFields):
    is_chat = True

    messages: list[OllamaMessage] = Field(default=[])
    tools: list[Any] = Field(default=[])

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def _prompt(self, runtime: Runtime) -> Prompt:
        messages = [message.translated() for message in self.messages]
        return self.conversation(messages, self.tools, ToolChoice(), prefill=True)


class GenerateBody(OllamaFields):
    is_chat = False

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = Field(default=[])
    raw: bool = False
    template: str = ""
    context: list[Any] = Field(default=[])

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def _prompt(self, runtime: Runtime) -> Prompt:
        refuse("context", bool(self.context), "Send the earlier messages to /api/chat")
        as_it_is = self.raw or "".join(self.template.split()) == "{{.Prompt}}"
        refuse("template", bool(self.template) and not as_it_is, "Fill it in, and set 'raw'")
        if self.suffix or as_it_is:
            for name in ("system", "images"):
                refuse(name, bool(getattr(self, name)), "Leave out 'raw' and 'suffix' to use it")
            if not self.suffix:
                return self.prompt
            return infill_prompt(runtime.tokenizer, runtime.ctx_size, self.prompt, self.suffix)
        system = [{"role": "system", "content": self.system}] * bool(self.system)
        user = OllamaMessage(role="user", content=self.prompt, images=self.images)
        return self.conversation([*system, user.translated()], [], ToolChoice())
