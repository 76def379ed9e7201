"""OpenAI's chat completions and completions."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from pydantic import Field

from pintpot.chat import CallPiece, Conversation
from pintpot.chat.calls import join_calls
from pintpot.chat.infill import infill_prompt
from pintpot.runtime import Done, Piece, Progress, TextRequest
from pintpot.server.dialects.common import results
from pintpot.server.dialects.common.chat_fields import ConversationFields
from pintpot.server.dialects.common.compat_fields import refuse
from pintpot.server.dialects.common.fields import (
    GenerationFields,
    Prompt,
    RawPrompt,
    TopCount,
    raw_prompts,
)
from pintpot.server.dialects.common.tools import ToolChoiceField
from pintpot.server.http.json_io import Json, RequestModel
from pintpot.server.progress import prompt_progress
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import Events, ResponseBuilder, ServerState


class StreamOptions(RequestModel):
    include_usage: bool = False


class OpenAIFields(GenerationFields):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChatBody(OpenAIFields, ConversationFields):
    # `chat` checks these two, as it does for Python's callers.
    messages: list[Any] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    tools: list[Any] = Field(
        default=[], examples=[[{"type": "function", "function": {"name": "now"}}]]
    )
    tool_choice: ToolChoiceField
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: TopCount = 0
    functions: Any = None  # known so that it can be refused: the model would see none of them
    web_search_options: Any = None  # likewise: the model would make up what it found

    def prepare(self, state: ServerState) -> ResponseBuilder:
        top = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return ChatBuilder(state, self, [self.prompt()], top)

    def prompt(self) -> Conversation:
        refuse("web_search_options", self.web_search_options is not None, "It has no web search")
        refuse("functions", bool(self.functions) and not self.tools, "Send them in 'tools'")
        choice = self.tool_choice.read(self.parallel_tool_calls)
        return self.conversation(
            self.messages, self.tools, choice, prefill=self.continue_final_message
        )


class TextCompletionBody(OpenAIFields):
    prompt: RawPrompt
    logprobs: TopCount | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int = 1

    def prepare(self, state: ServerState) -> ResponseBuilder:
        refuse("best_of", self.best_of not in (1, self.n), "Ask for 'n' choices, and pick one")
        prompts, runtime = raw_prompts(self.prompt), state.runtime
        if self.suffix:
            plain = isinstance(self.prompt, str) and not self.echo
            refuse("suffix", not plain, "Send it with one text as the prompt, and no 'echo'")
            prefix = str(self.prompt)
            prompts = [infill_prompt(runtime.tokenizer, runtime.ctx_size, prefix, self.suffix)]
        return TextCompletionBuilder(state, self, prompts, self.logprobs)

    def _text_request(self, state: ServerState, prompt: Prompt, top_logprobs: int) -> TextRequest:
        request = super()._text_request(state, prompt, top_logprobs)
        return replace(request, scores_prompt=self.echo and self.logprobs is not None)


class _OpenAIBuilder(ResponseBuilder):
    """The envelope around the choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, state: ServerState, body: OpenAIFields, prompts: Sequence[Prompt], top: int | None
    ) -> None:
        self.jobs = body.jobs(state, prompts, results.engine_top_logprobs(top))
        self._tokenizer = state.runtime.tokenizer
        self._include_usage = body.stream_options.include_usage
        self._n = body.n
        self._top = top
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": state.runtime.name,
        }

    @abstractmethod
    def _text(self, pieces: Sequence[Piece], whole: bool) -> Json:
        """The choice's fields that hold text."""

    @abstractmethod
    def _logprobs(self, index: int, entries: list[Json]) -> Json: ...

    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> Json:
        choices = [self._choice(i, pieces[i], done.reason, True) for i, done in enumerate(dones)]
        stats = {"usage": self._usage(dones), "timings": results.timings(dones[0].finish)}
        return self._head | {"choices": choices} | stats

    def on_progress(self, choice: int, progress: Progress) -> Iterator[Json]:
        yield self._head | {"choices": [self._choice(choice, [])]} | prompt_progress(progress)

    def on_piece(self, choice: int, piece: Piece) -> Iterator[Json]:
        if piece.content or piece.reasoning or piece.calls or self._top is not None:
            yield self._head | {"choices": [self._choice(choice, [piece])]}

    def on_done(self, choice: int, done: Done) -> Iterator[Json]:
        choices = [self._choice(choice, [], done.reason)]
        yield self._head | {"choices": choices, "timings": results.timings(done.finish)}

    def on_end(self, dones: Sequence[Done]) -> Events:
        if self._include_usage:
            yield self._head | {"choices": [], "usage": self._usage(dones)}
        yield b"data: [DONE]\n\n"

    def _choice(
        self, index: int, pieces: Sequence[Piece], reason: str | None = None, whole: bool = False
    ) -> Json:
        logprobs = None
        if self._top is not None and pieces:
            logprobs = self._logprobs(index, results.logprobs(pieces, self._tokenizer, self._top))
        text = self._text(pieces, whole)
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self, dones: Sequence[Done]) -> Json:
        """A prompt counts once, however many choices follow it."""
        firsts = [done.finish for done in dones[:: self._n]]
        prompt = sum(finish.prompt_tokens for finish in firsts)
        generated = sum(done.finish.generated_tokens for done in dones)
        reasoning = sum(done.reasoning_tokens for done in dones)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(f.cached_tokens for f in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


class ChatBuilder(_OpenAIBuilder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def on_start(self) -> Iterator[Json]:
        for index in range(len(self.jobs)):
            choice = self._choice(index, []) | {"delta": {"role": "assistant", "content": ""}}
            yield self._head | {"choices": [choice]}

    def _text(self, pieces: Sequence[Piece], whole: bool) -> Json:
        calls = join_calls(call for piece in pieces for call in piece.calls)
        fields = {
            "reasoning_content": "".join(piece.reasoning for piece in pieces),
            "content": "".join(piece.content for piece in pieces),
            "tool_calls": [_call(c) if whole else {"index": c.index} | _call(c) for c in calls],
        }
        present = {name: value for name, value in fields.items() if value}
        if whole:
            return {"message": {"role": "assistant", "content": None if calls else ""} | present}
        return {"delta": present}

    def _logprobs(self, index: int, entries: list[Json]) -> Json:
        return {"content": entries}


def _call(call: CallPiece) -> Json:
    """Clients join every string that they are sent, so the id and the name come only once."""
    if not call.first:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


class TextCompletionBuilder(_OpenAIBuilder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        state: ServerState,
        body: TextCompletionBody,
        prompts: Sequence[Prompt],
        top: int | None,
    ) -> None:
        super().__init__(state, body, prompts, top)
        self._echo = body.echo
        self._prompts = prompts
        self._offsets = [0] * len(self.jobs)

    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> Json:
        echoed = [[*self._echoed(index), *each] for index, each in enumerate(pieces)]
        return super().full_body(echoed, dones)

    def on_start(self) -> Iterator[Json]:
        for index in range(len(self.jobs)):
            for piece in self._echoed(index):
                yield from self.on_piece(index, piece)

    def _echoed(self, index: int) -> list[Piece]:
        if not self._echo:
            return []
        given = self._prompts[index // self._n]
        if not isinstance(given, str):
            given = self._tokenizer.decode(map(int, self.jobs[index].request.prompt))
        return [Piece(given, "", None)]

    def _text(self, pieces: Sequence[Piece], whole: bool) -> Json:
        return {"text": "".join(piece.content for piece in pieces)}

    def _logprobs(self, index: int, entries: list[Json]) -> Json:
        lengths = (len(entry["token"]) for entry in entries)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "text_offset": offsets,
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in reversed(entry["top_logprobs"])}
                if entry["logprob"] is not None
                else None
                for entry in entries
            ],
        }


def add_routes(routes: Routes) -> None:
    routes.generate("/v1/chat/completions /chat/completions", ChatBody)
    routes.generate("/v1/completions", TextCompletionBody)
