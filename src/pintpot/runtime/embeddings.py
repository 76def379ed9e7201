"""Requests for the embedding of a text."""

from collections.abc import Sequence
from dataclasses import dataclass

from pintpot.chat.guided.guide import GuideConfig
from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.tokenizer.tokenizer import LONGEST_TOKEN
from pintpot.engine.request import Request
from pintpot.errors import ContextOverflowError, RequestError
from pintpot.models.pooling import Pooler
from pintpot.runtime.events import PreparedRequest
from pintpot.runtime.runtime import Runtime


@dataclass(frozen=True)
class EmbeddingJob:
    """Submit `job` once. When it is done, `pooler` has the embedding."""

    job: PreparedRequest
    pooler: Pooler
    tokens: int


def no_pooling(name: str) -> RequestError:
    return RequestError(
        f"{name} is not an embedding model: it declares no pooling. Use one that does, "
        "with pooling_type in its GGUF or 1_Pooling/config.json in its folder."
    )


def prepare_embedding(runtime: Runtime, text: str | Sequence[int], truncate: bool) -> EmbeddingJob:
    """Token ids are taken as they are. With `truncate`, a long text loses its end."""
    if not (pooling := runtime.pooling):
        raise no_pooling(runtime.name)
    if not text:
        raise RequestError("An input is empty. Give each at least one token.")
    tokenizer, most = runtime.tokenizer, runtime.ctx_size - 1
    if isinstance(text, str):
        text, context = (text[: most * LONGEST_TOKEN], None) if truncate else (text, most)
        tokens = tokenizer.with_start(tokenizer.encode_plain(text, context))
        end = tokenizer.end_of_input
    else:
        tokenizer.check(text)
        tokens, end = list(text), []
    if len(tokens) + len(end) > most and not truncate:
        raise ContextOverflowError(len(tokens) + len(end), runtime.ctx_size)
    tokens = tokens[: most - len(end)] + end
    pooler = Pooler(pooling)
    read = tokens[:1] if pooling.kind == "cls" else tokens  # the first token sees no other
    request = Request(read, max_tokens=0, pooler=pooler)
    job = PreparedRequest(request, (), ParserConfig(), GuideConfig(), "none")
    return EmbeddingJob(job, pooler, len(tokens))
