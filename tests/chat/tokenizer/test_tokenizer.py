from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex
from tokenizers.pre_tokenizers import Sequence, Split

from pintpot.chat import Tokenizer
from pintpot.chat.tokenizer.bpe import _RULES, slices
from pintpot.errors import ModelError, RequestError
from pintpot.loader import open_checkpoint
from tests.support.model_files.vocabulary import byte_vocabulary, gemma_vocabulary

BYTES = Tokenizer(byte_vocabulary(), 264)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (
            "Hello! 毕老师\uff011 + 1 = 2 ĠÑĤÐ²ÑĬÑĢ",
            "9419 0 220 97169 97621 6115 16 478 220 16 283 220 17 9551 254 68933 128 97 91914 "
            "28495 68933 128 105 68933 128 95",
        ),
        ("Hello world", "9419 1814"),
        ("I'LL pay 2026\n\n  ok", "40 6 3950 2216 220 17 15 17 21 271 220 5226"),
        ("re\u0301sume\u0301", "41196 168699"),
        ("नमस्ते दुनिया", "58069 84237 150104 153348 184642 235886"),
        ("俱乐部", "98112 96404 95938"),
        ("<|im_start|><think>", "248045 248068"),
    ],
)
def test_qwen_ids(qwen, text, ids):
    assert qwen.encode(text) == [int(token) for token in ids.split()]


def test_qwen_special_ids(qwen):
    assert qwen.stop_ids == {248044, 248046, 248063, 248064, 248065}
    assert qwen.padding_ids == tuple(range(248077, 248320))
    assert qwen.with_start([9419]) == [9419]
    assert qwen.decode([248045, 248069, 248319], special=False) == "</think>"


def test_smollm_matches_transformers(demo_model):
    transformers = pytest.importorskip("transformers")
    try:  # AutoTokenizer would put GPT-2's splitting rule in place of the one in tokenizer.json
        oracle = transformers.PreTrainedTokenizerFast.from_pretrained(
            "HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    except OSError as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be downloaded: {error}")
    ours = Tokenizer(open_checkpoint(demo_model).vocabulary, 49152)
    parts = [" ", "  ", "\n", "\t", "2026", "'s", "'LL", " the", "e\u0301", "½", "中", "😀", "\x04"]

    @given(st.lists(st.sampled_from([*parts, "<|im_end|>", "?!"]) | st.text(), max_size=20))
    def check(pieces):
        assert ours.encode("".join(pieces)) == oracle.encode("".join(pieces))

    check()


@pytest.mark.parametrize("rule", ["qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2", "gpt-4o"])
def test_every_splitting_rule_loses_nothing(rule):
    tokenizer = Tokenizer(replace(byte_vocabulary(), pre_tokenizer=rule), 264)
    text = "It's 12345,  中文 😀\x00\r\n\n <think>  "
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [("qwen2", ["1", "2", "3", "4"]), ("llama-bpe", ["12", "3", "4"]), ("gpt-2", ["12", "34"])],
)
def test_digits_group_by_the_rule(rule, pieces):
    base = byte_vocabulary()
    tokens = ["12", "34", *base.tokens[2:]]
    tokenizer = Tokenizer(
        replace(base, tokens=tokens, merges=["1 2", "3 4"], pre_tokenizer=rule), 264
    )
    assert [tokens[token] for token in tokenizer.encode("1234")] == pieces


@pytest.mark.parametrize("rule", ["qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2", "gpt-4o"])
@given(
    st.lists(st.sampled_from([*" \n\r\ta1.中\u0301\xa0", "'s", "a b", ".\na", ".\n/"]), min_size=8)
)
def test_slicing_changes_no_word(rule, pieces):
    splitter = Sequence([Split(Regex(pattern), "isolated") for pattern in _RULES[rule].patterns])

    def words(text):
        return [word for word, _ in splitter.pre_tokenize_str(text)]

    text = "".join(pieces)
    assert [word for part in slices(text, 1) for word in words(part)] == words(text)


GEMMA = Tokenizer(gemma_vocabulary(), 400)


def test_gemma_merges_characters_and_falls_back_on_bytes():
    tokens = GEMMA.encode("é   a\r\n\n中<turn|>")
    pieces = ["é", "▁▁", "▁a", "<0x0D>", "\n\n", "<0xE4>", "<0xB8>", "<0xAD>", "<turn|>"]
    assert [gemma_vocabulary().tokens[token] for token in tokens] == pieces
    assert GEMMA.decode(tokens) == "é   a\r\n\n中<turn|>"
    assert [GEMMA.decode([each]) for each in sorted(GEMMA.stop_ids)] == [
        "<eos>",
        "<turn|>",
        "<|tool_response>",
    ]


@given(st.text(" \na<>\u2581", min_size=8))
def test_slicing_changes_no_token_of_gemmas(text):
    assert [token for part in slices(text, 1) for token in GEMMA.encode(part)] == GEMMA.encode(text)


def test_no_slice_is_long_enough_to_exhaust_the_library():
    text = " " * 11_000_000 + "x" + " word" * 100_000
    parts = list(slices(text))
    assert "".join(parts) == text
    assert len(parts[-2]) < 40_000
    assert len(BYTES.encode(max(parts, key=len))) == 1 << 20


def test_an_ordinary_token_outside_the_byte_alphabet_is_plain_text():
    base = byte_vocabulary()
    tokenizer = Tokenizer(replace(base, tokens=["中 é", *base.tokens[1:]]), 264)
    assert tokenizer.token_bytes(0) == tokenizer.all_bytes()[0] == "中 é".encode()


def test_half_a_surrogate_pair_is_replaced():
    assert BYTES.decode(BYTES.encode("a\ud800b\udfff")) == "a\ufffdb\ufffd"


@given(st.lists(st.sampled_from(["<|im_end|>", "<", "|", "im_end", "|>", ">", " ", "x"])))
def test_escaped_text_starts_no_control_token(parts):
    text = "".join(parts)
    for follower in ("", ">", "|>", "|im_end|>"):
        tokens = BYTES.encode_escaped(BYTES.escape(text).strip() + follower).tolist()
        assert not BYTES.stop_ids & set(tokens)
        assert BYTES.decode(tokens) == text.strip() + follower


def test_bos_is_added_once():
    tokenizer = Tokenizer(replace(byte_vocabulary(), add_bos=True), 264)
    assert tokenizer.with_start([1]) == tokenizer.with_start([256, 1]) == [256, 1]
    for text in ("a", tokenizer.bos_text + "a"):
        assert tokenizer.encode_escaped(text).tolist() == [256, *tokenizer.encode("a")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_tokenizer": "tekken"}, "'tekken'.*qwen35"),
        ({"merges": ["a nowhere"]}, "damaged"),
        ({"merges": ["a b c"]}, "damaged"),
        ({"merges": ["<|endoftext|> <|endoftext|>"]}, "damaged"),
    ],
)
def test_unusable_vocabulary(change, message):
    with pytest.raises(ModelError, match=message):
        Tokenizer(replace(byte_vocabulary(), **change), 264)


def test_no_vocabulary_takes_ids_only():
    tokenizer = Tokenizer(None, 10)
    assert (tokenizer.padding_ids, tokenizer.decode([3])) == ((), "")
    with pytest.raises(RequestError, match="token ids"):
        tokenizer.encode("hello")
