"""One conversation in each API, streamed through its official SDK."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import anthropic
import openai

from benchmarks.agents.workspace import TOOLS
from benchmarks.compare.engines import PATIENCE

SYSTEM = (
    "You are a coding agent, working in a project's folder. Use the tools to read and change its "
    "files: never guess what a file holds. When the task is done, answer in one sentence."
)
MAX_TOKENS = 320
FAILURES = (openai.APIError, anthropic.APIError)


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, if the server did its job


@dataclass(frozen=True)
class Turn:
    text: str
    calls: list[Call]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


class Dialect(ABC):
    def __init__(self, url: str, request: str) -> None:
        self._url = url
        self.history: list[Any] = [{"role": "user", "content": request}]

    @abstractmethod
    def ask(self) -> Turn:
        """The model's next turn, which joins the history."""

    @abstractmethod
    def add_results(self, results: Sequence[tuple[Call, str]]) -> None: ...

    def _openai(self) -> openai.OpenAI:
        return openai.OpenAI(
            base_url=f"{self._url}/v1", api_key="-", timeout=PATIENCE, max_retries=0
        )


class Chat(Dialect):
    def ask(self) -> Turn:
        text, usage = "", None
        parts: dict[int, list[str]] = {}
        with self._openai() as client:
            options: Any = {"stream": True, "stream_options": {"include_usage": True}}
            for chunk in client.chat.completions.create(**self._request(), **options):
                usage = chunk.usage or usage
                for choice in chunk.choices:
                    text += choice.delta.content or ""
                    for call in choice.delta.tool_calls or ():
                        new = call.id, call.function.name, call.function.arguments
                        old = parts.get(call.index, ["", "", ""])
                        parts[call.index] = [a + (b or "") for a, b in zip(old, new, strict=True)]
        assert usage
        cached = usage.prompt_tokens_details.cached_tokens
        calls = [Call(*each) for each in parts.values()]
        turn = Turn(text, calls, usage.prompt_tokens, cached, usage.completion_tokens)
        self.add_turn(turn)
        return turn

    def raw_text(self) -> tuple[str, int]:
        """The next turn's tokens as the model wrote them, and how many there are."""
        with self._openai() as client:
            answer = client.chat.completions.create(
                **self._request(), logprobs=True, top_logprobs=1
            )
        tokens = answer.choices[0].logprobs.content
        data = b"".join(bytes(each.bytes or ()) for each in tokens)
        return data.decode(errors="replace"), answer.usage.completion_tokens

    def add_turn(self, turn: Turn) -> None:
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in turn.calls
        ]
        message = {"role": "assistant", "content": turn.text}
        self.history.append(message | {"tool_calls": calls} if calls else message)

    def add_results(self, results: Sequence[tuple[Call, str]]) -> None:
        self.history += [{"role": "tool", "tool_call_id": c.id, "content": r} for c, r in results]

    def _request(self) -> dict[str, Any]:
        return {
            "model": "local",
            "messages": [{"role": "system", "content": SYSTEM}, *self.history],
            "tools": [{"type": "function", "function": tool} for tool in TOOLS],
            "max_tokens": MAX_TOKENS,
        }


class Responses(Dialect):
    def ask(self) -> Turn:
        tools: Any = [{"type": "function", **tool, "strict": False} for tool in TOOLS]
        with self._openai() as client:
            *_, last = client.responses.create(
                model="local",
                instructions=SYSTEM,
                input=self.history,
                tools=tools,
                max_output_tokens=MAX_TOKENS,
                store=False,
                stream=True,
            )
        response = getattr(last, "response", None)
        if not (response and response.usage):
            raise ValueError(f"the stream ended with {last.type}")
        self.history += [item.model_dump(exclude_none=True) for item in response.output]
        made = (item for item in response.output if item.type == "function_call")
        calls = [Call(item.call_id, item.name, item.arguments) for item in made]
        usage, text = response.usage, response.output_text
        cached = usage.input_tokens_details.cached_tokens
        return Turn(text, calls, usage.input_tokens, cached, usage.output_tokens)

    def add_results(self, results: Sequence[tuple[Call, str]]) -> None:
        kind = "function_call_output"
        self.history += [{"type": kind, "call_id": call.id, "output": r} for call, r in results]


class Messages(Dialect):
    def ask(self) -> Turn:
        tools: Any = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in TOOLS
        ]
        with (
            anthropic.Anthropic(
                base_url=self._url, api_key="-", timeout=PATIENCE, max_retries=0
            ) as client,
            client.messages.stream(
                model="local",
                system=SYSTEM,
                messages=self.history,
                tools=tools,
                max_tokens=MAX_TOKENS,
            ) as stream,
        ):
            message = stream.get_final_message()
        blocks, usage = message.content, message.usage
        self.history.append({"role": "assistant", "content": blocks})
        text = "".join(block.text for block in blocks if block.type == "text")
        calls = [Call(b.id, b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"]
        cached = usage.cache_read_input_tokens or 0
        return Turn(text, calls, usage.input_tokens + cached, cached, usage.output_tokens)

    def add_results(self, results: Sequence[tuple[Call, str]]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": c.id, "content": r} for c, r in results]
        self.history.append({"role": "user", "content": blocks})


DIALECTS: dict[str, type[Dialect]] = {"chat": Chat, "responses": Responses, "messages": Messages}
