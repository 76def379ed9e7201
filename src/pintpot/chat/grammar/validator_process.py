"""The script of `validator.py`'s subprocess. It imports nothing of pintpot's."""

import time
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

MAX_ALTERNATIVES = 20_000  # at one point; by default llguidance gives up on a list of 2,000 words


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def handle(task: str, text: str) -> tuple[str, str, float]:
    """The converted grammar, the error, and the CPU seconds."""
    tokenizer = _tokenizer()
    limits = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)
    start, converted = time.process_time(), ""
    try:
        if task == "convert":
            text = converted = grammar_from("grammar", text)
        matcher = LLMatcher(tokenizer, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now, as when nothing fits
        error = matcher.get_error()
    except ValueError as problem:
        error = str(problem)
    return converted, error.strip().partition("\n")[0][:200], time.process_time() - start
