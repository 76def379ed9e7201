"""An OpenAI Responses response, whole or as a stream of output items."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from pintpot.chat import Tokenizer
from pintpot.errors import ContextOverflowError
from pintpot.runtime import Done, Piece, Progress, Runtime
from pintpot.server.dialects.common import results
from pintpot.server.dialects.common.chat_fields import Thinking
from pintpot.server.dialects.responses import items
from pintpot.server.dialects.responses.request import ResponsesFields
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json
from pintpot.server.progress import prompt_progress
from pintpot.server.serving import ResponseBuilder

_HELD_TOKENS = 64  # more than any tag or character is cut into


class ResponsesBuilder(ResponseBuilder):
    _tokenizer: Tokenizer

    def __init__(self, body: ResponsesFields) -> None:
        wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        self.top = body.top_logprobs if wants_logprobs else None
        self._offered = body.offered()
        self._probe = not body.input
        self._stream = body.stream
        self._summary = isinstance(body.reasoning, Thinking) and bool(body.reasoning.summary)
        self._head = _head(body.model if isinstance(body.model, str) else "", body)
        self._created = False
        self._numbers = itertools.count()
        self._items: list[items.OutputItem] = []
        self._open: items.OutputItem | None = None
        self._held: deque[Json] = deque(maxlen=_HELD_TOKENS)

    def use_model(self, runtime: Runtime) -> None:
        self._tokenizer = runtime.tokenizer
        self._head["model"] = runtime.name

    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> object:
        for piece in pieces[0]:
            deque(self.on_piece(0, piece), maxlen=0)
        return list(self.on_done(0, dones[0]))[-1]["response"]

    def on_start(self) -> Iterator[Json]:
        if not self._created:
            self._created = True
            yield self._event("created", response=self._response("in_progress", []))
        yield from self.keep_alive()

    def on_progress(self, choice: int, progress: Progress) -> Iterator[Json]:
        return (event | prompt_progress(progress) for event in self.keep_alive())

    def keep_alive(self) -> Iterator[Json]:
        """Codex's timer counts only events, not comments."""
        yield self._event("in_progress", response=self._response("in_progress", []))

    def on_piece(self, choice: int, piece: Piece) -> Iterator[Json]:
        if self.top is not None:
            self._held += results.logprobs([piece], self._tokenizer, self.top)
        for part in results.parts([piece]):
            if item := self._new_item(part):
                yield from self._close("completed")
                self._items.append(item)
                self._open = item
                yield self._item_event("added", item)
                yield from self._inside(item, item.opened())
            assert self._open
            yield from self._inside(self._open, self._open.add(part.text, self._logprobs(part)))
            if part.call and part.call.last:
                yield from self._close("completed")

    def on_done(self, choice: int, done: Done) -> Iterator[Json]:
        finish = done.finish
        hit_max_tokens = finish.generated_tokens == self.jobs[0].request.max_tokens
        if self._stream and done.reason == "length" and not hit_max_tokens:
            # Codex would keep a cut answer, and then have no room for any later turn.
            context = finish.prompt_tokens + finish.generated_tokens
            yield from self.on_error(ErrorInfo.of(ContextOverflowError(context, context)))
            return
        status = "incomplete" if done.reason == "length" and not self._probe else "completed"
        if isinstance(self._open, items.Call):  # Codex would run it if it were sent as done
            self._open.status = status = "incomplete"
        else:
            yield from self._close(status)
        response = self._response(status, self._items) | {
            "usage": _usage(done),
            "timings": results.timings(done.finish),
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(status, response=response)

    def on_error(self, error_info: ErrorInfo) -> list[Json]:
        error = {"code": error_info.code or "server_error", "message": error_info.message}
        response = self._response("failed", self._items) | {"error": error}
        return [self._event("failed", response=response)]

    def _new_item(self, part: results.AnswerPart) -> items.OutputItem | None:
        """None if the part belongs to the open one."""
        if part.kind == "reasoning":
            opened = isinstance(self._open, items.Reasoning)
            return None if opened else items.Reasoning(self._summary)
        if not part.call:
            return None if isinstance(self._open, items.MessageItem) else items.MessageItem()
        if not part.call.first:
            return None
        if part.call.name not in self._offered:  # the client can tell the model so
            return items.FunctionCall(part.call, "", part.call.name)
        namespace, tool = self._offered[part.call.name]
        kind = items.CustomCall if tool.type == "custom" else items.FunctionCall
        return kind(part.call, namespace, tool.name)

    def _close(self, status: str) -> Iterator[Json]:
        item, self._open = self._open, None
        if item:
            item.status = status
            yield from self._inside(item, item.closed())
            yield self._item_event("done", item)

    def _logprobs(self, part: results.AnswerPart) -> list[Json]:
        """Of the latest tokens, those that spell this text: tags before it are not its own."""
        entries: list[Json] = []
        missing = len(part.text.encode(errors="replace")) if part.kind == "content" else 0
        while self._held and missing > 0:
            entries.insert(0, self._held.pop())
            missing -= len(entries[0]["bytes"])
        if entries:
            self._held.clear()
        return entries

    def _response(self, status: str, output: Sequence[items.OutputItem]) -> Json:
        return self._head | {"status": status, "output": [item.json() for item in output]}

    def _event(self, kind: str, /, **fields: object) -> Json:
        return fields | {"type": f"response.{kind}", "sequence_number": next(self._numbers)}

    def _item_event(self, kind: str, item: items.OutputItem) -> Json:
        index = len(self._items) - 1
        return self._event(f"output_item.{kind}", output_index=index, item=item.json())

    def _inside(self, item: items.OutputItem, events: Iterable[Json]) -> Iterator[Json]:
        index = len(self._items) - 1
        for event in events:
            yield self._event(event["type"], item_id=item.id, output_index=index, **event)


def _head(model: str, body: ResponsesFields) -> Json:
    choice = body.tool_choice
    named = choice.model_dump(exclude_unset=True)
    tools = [{"type": t.type} | t.model_dump(exclude_unset=True) for t in body.tools if t.name]
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "store": False,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tool_choice": named if len(named) > 1 else choice.type,
        "tools": tools,
        "usage": None,
    }


def _usage(done: Done) -> Json:
    finish = done.finish
    return {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finish.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": finish.prompt_tokens + finish.generated_tokens,
    }
