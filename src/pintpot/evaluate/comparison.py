"""Runs each model and cache type in turn through the same tests."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from pintpot.chat import Tokenizer
from pintpot.core.step import PAGE_TOKENS
from pintpot.errors import ModelError, SettingsError
from pintpot.evaluate import hellaswag, needle_in_haystack, perplexity
from pintpot.evaluate.chunks import Chunks, split_text
from pintpot.evaluate.estimates import Estimate
from pintpot.evaluate.needle_in_haystack import Recall
from pintpot.evaluate.perplexity import Divergence
from pintpot.evaluate.saved_logits import SavedLogits, saving
from pintpot.evaluate.scorer import OUTPUTS, SLOTS, Scorer
from pintpot.loader import load_model, open_headers, resolve_model
from pintpot.options import Options
from pintpot.plan.planner import plan_model, this_machine
from pintpot.runtime import load_backend


@dataclass(frozen=True)
class EvalSuite:
    text: str | None  # None: the saved reference's tokens, if there is one
    length: int  # of a chunk
    unscored: int
    max_chunks: int | None
    tasks: Sequence[hellaswag.Task] = ()
    needle_lengths: Sequence[int] = ()
    needle_trials: int = 1


@dataclass(frozen=True)
class EvalResult:
    model: str
    cache_type_k: str
    cache_type_v: str
    is_reference: bool
    weight_bytes: int
    kv_bytes: int  # with the model's own context full
    tokens: int = 0  # that perplexity and divergence are taken over
    perplexity: Estimate | None = None
    kl_divergence: Divergence | None = None
    hellaswag: Estimate | None = None
    needles: Sequence[Recall] = ()


@dataclass(frozen=True)
class _Candidate:
    """A candidate that is known to load."""

    options: Options
    tokenizer: Tokenizer
    chunks: Chunks | None
    own_context: int


class Comparison:
    """Every candidate is checked on creation, so that a mistake does not surface hours later.

    Without a `reference`, the first candidate becomes it, if its predictions are to be saved
    (`save_to`) or the others are to be compared with them (`against_first`).
    """

    def __init__(
        self,
        candidates: Sequence[Options],
        suite: EvalSuite,
        reference: SavedLogits | None = None,
        save_to: Path | None = None,
        against_first: bool = False,
    ) -> None:
        self._suite, self.reference, self._save_to = suite, reference, save_to
        self._texts: dict[str, tuple[Tokenizer, Chunks | None, int]] = {}
        self._entries = [self._prepare(options) for options in candidates]
        first = self._entries[0]
        self._records = bool(first.chunks and not reference and (save_to or against_first))
        for entry in self._entries:
            if reference:
                wanted = reference.read_by(entry.tokenizer).first(suite.max_chunks)
                _check_same_tokens(entry, wanted, reference.vocab_size, reference.text_digest)
            elif self._records and first.chunks:
                digest = first.chunks.digest(first.tokenizer)
                _check_same_tokens(entry, first.chunks, first.tokenizer.vocab_size, digest)
        self.warnings: list[str] = []

    def run(self, progress: Callable[[str], None]) -> Iterator[EvalResult]:
        for number, entry in enumerate(self._entries):
            label = f"{number + 1} of {len(self._entries)}, {short_name(entry.options.model)}"
            yield self._measure(entry, self._records and not number, _prefixed(progress, label))

    def _prepare(self, options: Options) -> _Candidate:
        machine = this_machine(options)
        checkpoint = open_headers(resolve_model(options.model))
        model = load_model(checkpoint)
        if model.pooling:
            raise ModelError(f"{checkpoint.path} is an embedding model, so it predicts no tokens.")
        if options.model not in self._texts:
            tokenizer = Tokenizer(checkpoint.vocabulary, model.vocab_size)
            chunks = self._split_text(tokenizer)
            self._texts[options.model] = tokenizer, chunks, self._longest(tokenizer, chunks)
        tokenizer, chunks, longest = self._texts[options.model]
        options = options.with_values(
            ctx_size=longest,
            parallel=SLOTS,
            cache_ram=0,
            slot_save_path=None,
            spec_type="none",
            no_mmproj=True,
        )
        plan = plan_model(options, checkpoint, model, machine, OUTPUTS)
        if plan.fit.ctx_size < longest:
            raise SettingsError(
                f"The tests need a context of {longest:,} tokens, and {options.model} has "
                f"{plan.fit.ctx_size:,}. Lower -c or --needle."
            )
        return _Candidate(options, tokenizer, chunks, model.context_length)

    def _split_text(self, tokenizer: Tokenizer) -> Chunks | None:
        suite, reference = self._suite, self.reference
        if suite.text is None:
            return reference.read_by(tokenizer).first(suite.max_chunks) if reference else None
        saved = len(reference.chunks.tokens) if reference else None
        max_chunks = min(filter(None, (suite.max_chunks, saved)), default=None)
        return split_text(suite.text, tokenizer, suite.length, suite.unscored, max_chunks)

    def _longest(self, tokenizer: Tokenizer, chunks: Chunks | None) -> int:
        suite = self._suite
        if suite.needle_lengths:
            needle_in_haystack.build(tokenizer, min(suite.needle_lengths), seed=0)
        texts = (text for task in suite.tasks for text in hellaswag.encode(task, tokenizer))
        return max(2, chunks.length if chunks else 0, *map(len, texts), *suite.needle_lengths)

    def _measure(
        self, entry: _Candidate, is_reference: bool, progress: Callable[[str], None]
    ) -> EvalResult:
        progress("loading")
        loaded = load_backend(entry.options, OUTPUTS)
        self.warnings += [each for each in loaded.plan.warnings if each not in self.warnings]
        suite, tokenizer = self._suite, entry.tokenizer
        result = EvalResult(
            entry.options.model,
            *loaded.plan.fit.layout.codecs,
            is_reference=is_reference,
            weight_bytes=loaded.model.weight_bytes,
            kv_bytes=loaded.plan.fit.footprint.page_bytes * entry.own_context // PAGE_TOKENS,
        )
        with closing(loaded.backend), loaded.watch.checking():
            scorer = Scorer(loaded.backend)
            if chunks := entry.chunks:
                with ExitStack() as stack:
                    writer = None
                    if is_reference:
                        name, digest = short_name(result.model), chunks.digest(tokenizer)
                        file = saving(self._save_to, name, scorer.vocab_size, chunks, digest)
                        writer = stack.enter_context(file)
                        stack.enter_context(loaded.watch.checking())  # before the file is kept
                    found, kl = perplexity.measure(scorer, chunks, self.reference, writer, progress)
                if writer:
                    self.reference = writer.read_back()
                result = replace(result, tokens=chunks.scored, perplexity=found, kl_divergence=kl)
            if suite.tasks:
                score = hellaswag.measure(scorer, tokenizer, suite.tasks, progress)
                result = replace(result, hellaswag=score)
            recalls = [
                needle_in_haystack.measure(scorer, tokenizer, length, suite.needle_trials, progress)
                for length in suite.needle_lengths
            ]
        return replace(result, needles=recalls)


def short_name(model: str) -> str:
    return os.path.basename(os.path.abspath(model)).removesuffix(".gguf")


def _prefixed(progress: Callable[[str], None], label: str) -> Callable[[str], None]:
    return lambda step: progress(f"{label}: {step}")


def _check_same_tokens(entry: _Candidate, wanted: Chunks, vocab_size: int, digest: str) -> None:
    assert entry.chunks is not None
    model, tokenizer = entry.options.model, entry.tokenizer
    if tokenizer.vocab_size != vocab_size or digest not in ("", wanted.digest(tokenizer)):
        raise SettingsError(
            f"{model} has another vocabulary than the reference, so their predictions cannot be "
            "compared. Give a reference that is the same model."
        )
    ours = entry.chunks.tokens
    if ours.tolist() != wanted.tokens[: len(ours)].tolist():
        raise SettingsError(
            f"{model} reads this text as other tokens than the reference did. Saved logits hold "
            "their own text: leave out -f."
        )
