"""A mask is the same whichever thread works it out."""

import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from pintpot.chat import Tokenizer
from pintpot.chat.guided.compiler import GrammarCompiler
from tests.support.model_files.vocabulary import byte_vocabulary

BYTES = Tokenizer(byte_vocabulary(), 264)
GRAMMAR = 'root ::= [ab] [^x] "c"'


@pytest.mark.parametrize("mask_thread", ["prompt", "late", "real"])
def test_a_token_is_taken_once(mask_thread):
    compiler, offered = GrammarCompiler(BYTES), []
    if mask_thread != "real":
        submit = offered.append if mask_thread == "late" else lambda task: task()
        compiler._mask_thread = SimpleNamespace(submit=submit)
    constraint, allowed = compiler.from_source(GRAMMAR), []
    for token in BYTES.encode("aqc"):
        logits = np.arange(264, dtype=np.float32)
        constraint.restrict(logits)
        allowed.append(BYTES.decode(logits[logits > -np.inf].astype(int).tolist()))
        for task in offered:
            task()
        constraint.accept(token)
    assert (allowed[0], allowed[2], constraint.complete) == ("ab", "c", True)
    assert "wyz" in allowed[1]


def test_the_mask_thread_ends_with_its_compiler():
    before = set(threading.enumerate())
    constraint = GrammarCompiler(BYTES).from_source(GRAMMAR)
    constraint.accept(BYTES.encode("a")[0])
    (thread,) = (t for t in set(threading.enumerate()) - before if t.name == "pintpot-grammar")
    del constraint
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()
