"""Text is tokenized once, and gives the ids that it would all at once."""

from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pintpot.chat import ChatTemplate, Conversation, Tokenizer
from pintpot.chat.tokenizer import tokenizer as module
from pintpot.chat.tokenizer.bpe import build_bpe, slices
from pintpot.core.lru_cache import LruCache
from pintpot.errors import ContextOverflowError
from tests.support.model_files.vocabulary import byte_vocabulary

PROSE = "".join(f"Line {n} of the file.\n" for n in range(5000))


def watched():
    """A tokenizer, and each text that it gives to the library."""
    tokenizer, seen = Tokenizer(byte_vocabulary(), 264), []
    bpe = tokenizer._bpe
    tokenizer._bpe = lambda text: seen.append(text) or bpe(text)
    return tokenizer, seen


def test_a_turn_tokenizes_only_what_is_new():
    tokenizer, seen = watched()
    template = ChatTemplate(None, tokenizer)
    first = [{"role": "user", "content": PROSE}]
    template.encode(Conversation(first))
    seen.clear()
    second = Conversation([*first, {"role": "assistant", "content": "Read."}])
    tokens = template.encode(second).tokens.tolist()
    assert seen == ["assistant\nRead."]
    assert tokenizer.decode(tokens) == template.render(second)


def test_so_does_a_text_that_grows():
    tokenizer, seen = watched()
    tokenizer.encode(PROSE).clear()  # the caller's to change
    seen.clear()
    assert tokenizer.decode(tokenizer.encode(PROSE + "More.")) == PROSE + "More."
    assert len("".join(seen)) < 5000


def test_cached_ids_are_those_of_the_whole(monkeypatch):
    base = byte_vocabulary()
    merges = ["a a", "Ġ a", "Ġ Ġ", "Ċ Ċ", ". Ċ", "Ã ©", "' s", "Ġ Ċ"]
    tokens = [*(merge.replace(" ", "") for merge in merges), *base.tokens]
    kinds = base.kinds[[0] * len(merges) + list(range(len(base.tokens)))]
    vocabulary = replace(base, tokens=tokens, kinds=kinds, merges=merges)
    monkeypatch.setattr(module, "slices", partial(slices, size=3))
    monkeypatch.setattr(module, "CACHE_BYTES", 20_000)
    tokenizer, whole = Tokenizer(vocabulary, len(tokens)), build_bpe(vocabulary)

    @given(st.lists(st.sampled_from([*" \na.e\u0301", "'s", " a", ".\na"]), min_size=10))
    def check(pieces):
        for end in range(len(pieces)):
            text = "".join(pieces[: end + 1])
            assert tokenizer.encode(text) == whole(text)

    check()


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    cache = LruCache(10_000)
    for key in range(100):
        cache.put(key, f"value {key}", 1000)
        assert cache.get(0) == "value 0"
        assert cache.used_bytes <= 10_000
    cache.put("huge", "value", 10_000)
    assert [cache.get(key) for key in (1, 99, "huge")] == [None, "value 99", None]


def test_a_prompt_far_over_the_context_is_not_read_to_its_end():
    tokenizer, seen = watched()
    with pytest.raises(ContextOverflowError, match=f"has about {len(PROSE)} "):
        tokenizer.encode(PROSE, context=1000)
    assert len("".join(seen)) < 25_000 < len(PROSE) / 4
    assert len(tokenizer.encode(PROSE[:17_000], context=1000)) == 17_000
