"""The items of a Responses answer, and the events that open, extend and close each kind."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from pintpot.chat import CallPiece
from pintpot.server.dialects.responses.request import FREE_TEXT
from pintpot.server.http.json_io import Json


class OutputItem(ABC):
    """Its events lack the `response.` prefix and their place in the stream."""

    id_prefix: str

    def __init__(self) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self.status = "in_progress"
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def json(self) -> Json:
        return {"id": self.id, "status": self.status} | self._fields()

    @abstractmethod
    def _fields(self) -> Json: ...

    def opened(self) -> Iterable[Json]:
        return ()

    def add(self, text: str, logprobs: list[Json]) -> Iterable[Json]:
        self._texts.append(text)
        return ()

    @abstractmethod
    def closed(self) -> Iterator[Json]: ...


class Reasoning(OutputItem):
    """A client that asks for a summary shows only that, so it gets the whole text as one."""

    id_prefix = "rs"

    def __init__(self, as_summary: bool) -> None:
        super().__init__()
        self._as_summary = as_summary
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"
        self._place = {"summary_index" if as_summary else "content_index": 0}

    def _fields(self) -> Json:
        content = [{"type": "reasoning_text", "text": self.text}] if self._texts else []
        summary = [self._part()] if self._texts and self._as_summary else []
        return {"type": "reasoning", "summary": summary, "content": content}

    def _part(self) -> Json:
        return {"type": "summary_text" if self._as_summary else "reasoning_text", "text": self.text}

    def opened(self) -> Iterator[Json]:
        yield {"type": f"{self._part_event}.added", "part": self._part(), **self._place}

    def add(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._texts.append(text)
        yield {"type": f"{self._text_event}.delta", "delta": text, **self._place}

    def closed(self) -> Iterator[Json]:
        yield {"type": f"{self._text_event}.done", "text": self.text, **self._place}
        yield {"type": f"{self._part_event}.done", "part": self._part(), **self._place}


class MessageItem(OutputItem):
    id_prefix = "msg"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs: list[Json] = []

    def _fields(self) -> Json:
        content = [self._part()] if self._texts else []
        return {"type": "message", "role": "assistant", "content": content}

    def _part(self) -> Json:
        return {"type": "output_text", "annotations": []} | self._said()

    def _said(self) -> Json:
        return {"text": self.text, "logprobs": list(self._logprobs)}

    def opened(self) -> Iterator[Json]:
        yield {"type": "content_part.added", "content_index": 0, "part": self._part()}

    def add(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._texts.append(text)
        self._logprobs += logprobs
        yield {"type": "output_text.delta", "content_index": 0, "delta": text, "logprobs": logprobs}

    def closed(self) -> Iterator[Json]:
        yield {"type": "output_text.done", "content_index": 0} | self._said()
        yield {"type": "content_part.done", "content_index": 0, "part": self._part()}


class Call(OutputItem):
    def __init__(self, first: CallPiece, namespace: str, name: str) -> None:
        super().__init__()
        self._names = {"call_id": first.id, "name": name}
        if namespace:
            self._names["namespace"] = namespace


class FunctionCall(Call):
    id_prefix = "fc"

    def _fields(self) -> Json:
        return {"type": "function_call", "arguments": self.text} | self._names

    def add(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._texts.append(text)
        if text:
            yield {"type": "function_call_arguments.delta", "delta": text}

    def closed(self) -> Iterator[Json]:
        name = self._names["name"]
        yield {"type": "function_call_arguments.done", "name": name, "arguments": self.text}


class CustomCall(Call):
    """Its free text comes as a JSON argument, so it is held back until it is whole."""

    id_prefix = "ctc"

    def _input(self) -> str:
        if self.status != "completed":
            return ""
        arguments = json.loads(self.text)
        value = arguments.get(FREE_TEXT, next(iter(arguments.values()), ""))
        return value if isinstance(value, str) else json.dumps(value)

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", "input": self._input()} | self._names

    def closed(self) -> Iterator[Json]:
        yield {"type": "custom_tool_call_input.delta", "delta": self._input()}
        yield {"type": "custom_tool_call_input.done", "input": self._input()}
