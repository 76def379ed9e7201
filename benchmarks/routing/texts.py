"""Real text that comes with Python, or with this repository."""

import inspect
from collections.abc import Sequence
from importlib import import_module
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from benchmarks.compare.engines import BenchError
from benchmarks.compare.models import ROOT
from pintpot.chat import Tokenizer

NAMES = ("tuning", "code", "prose", "mixed")
"""The cache's constants and the planner's are fitted to the first, which shares no source."""

TURNS = 4
"""How often a mixed text comes back to each source, as an agent does to talk and to code."""


def read(name: str, tokenizer: Tokenizer, length: int) -> NDArray[np.int32]:
    """Equal parts from the middle of four sources."""
    sources, turns = _sources(name), TURNS if name in ("tuning", "mixed") else 1
    each = -(-length // (len(sources) * turns)) * turns
    parts = []
    for source in sources:
        tokens = tokenizer.encode(source, special=False)
        if len(tokens) < each:
            raise BenchError(f"The {name} text has {len(sources) * len(tokens):,} tokens at most.")
        parts.append(tokens[(len(tokens) - each) // 2 :][:each])
    in_turns = np.array(parts, np.int32).reshape(len(sources), turns, -1).swapaxes(0, 1)
    return in_turns.ravel()[:length]


def noise(name: str, tokenizer: Tokenizer, length: int) -> NDArray[np.int32]:
    """Random tokens in place of that text."""
    random = np.random.default_rng(NAMES.index(name))
    return random.integers(tokenizer.vocab_size, size=length, dtype=np.int32)


def _sources(name: str) -> Sequence[str]:
    if name == "tuning":
        return _code("shutil"), topics["debugger"], _code("fractions"), topics["formatstrings"]
    code = [_code(module) for module in ("argparse", "tarfile", "asyncio.base_events", "pickle")]
    licence = (ROOT / "LICENSE").read_text("utf-8")
    prose = [topics["execmodel"], licence, topics["types"], topics["comparisons"]]
    return {"code": code, "prose": prose, "mixed": [code[0], prose[0], code[1], prose[1]]}[name]


def _code(module: str) -> str:
    return inspect.getsource(import_module(module))
