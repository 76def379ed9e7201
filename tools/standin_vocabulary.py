"""The stand-ins' vocabularies: every byte, runs of letters, and their family's special tokens."""

import itertools

import gguf
from gguf import TokenType

from tools.standin_shapes import Shape

SPECIAL_SLOTS = 276
# fmt: off
SPECIALS = {  # offset from the first special token, as in the real vocabulary
    0: "<|endoftext|>", 1: "<|im_start|>", 2: "<|im_end|>", 9: "<|vision_start|>",
    10: "<|vision_end|>", 12: "<|image_pad|>", 13: "<|video_pad|>", 14: "<tool_call>",
    15: "</tool_call>", 22: "<tool_response>", 23: "</tool_response>", 24: "<think>",
    25: "</think>",
}
HARMONY_SPECIALS = {
    0: "<|startoftext|>", 1: "<|endoftext|>", 2: "<|return|>", 3: "<|constrain|>", 5: "<|channel|>",
    6: "<|start|>", 7: "<|end|>", 8: "<|message|>", 12: "<|call|>",
}
GEMMA_CONTROLS = (
    "<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|think|>",
)
GEMMA_MARKS = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
)
PRE_TOKENIZERS = {"llama": "smollm", "qwen35": "qwen35", "qwen35moe": "qwen35", "gpt-oss": "gpt-4o"}
# fmt: on


def add_tokenizer(writer: gguf.GGUFWriter, s: Shape) -> None:
    if s.architecture == "gemma4":
        _add_characters(writer, s.vocab)
    else:
        specials = HARMONY_SPECIALS if s.architecture == "gpt-oss" else SPECIALS
        _add_bytes(writer, s.vocab, PRE_TOKENIZERS.get(s.architecture, "qwen2"), specials)


def _add_bytes(writer: gguf.GGUFWriter, size: int, pre: str, specials: dict[int, str]) -> None:
    """A byte-level BPE, whose special tokens come last."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    tokens = [chr(byte) for byte in visible] + [chr(256 + i) for i in range(len(hidden))]
    words = _words(size - SPECIAL_SLOTS - 256, space="\u0120")
    tokens += words
    first = len(tokens)
    kinds = [TokenType.NORMAL] * first
    for slot in range(SPECIAL_SLOTS):
        tokens.append(specials.get(slot, f"[PAD{first + slot}]"))
        kind = TokenType.CONTROL if tokens[-1].startswith("<|") else TokenType.USER_DEFINED
        kinds.append(kind if slot in specials else TokenType.UNUSED)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    _add_tokens(writer, tokens, kinds, words)
    writer.add_bos_token_id(first)
    writer.add_pad_token_id(first)
    writer.add_eos_token_id(first + 2)
    writer.add_add_bos_token(False)


def _add_characters(writer: gguf.GGUFWriter, size: int) -> None:
    """Gemma's BPE over characters, which falls back on bytes. Its special tokens come first."""
    kinds = dict.fromkeys(GEMMA_CONTROLS, TokenType.CONTROL)
    kinds |= dict.fromkeys(GEMMA_MARKS, TokenType.USER_DEFINED)
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(["\u2581", "\n", *map(chr, range(33, 127))], TokenType.NORMAL)
    words = _words(size - len(kinds), space="\u2581")
    kinds |= dict.fromkeys(words, TokenType.NORMAL)
    writer.add_tokenizer_model("gemma4")
    _add_tokens(writer, list(kinds), list(kinds.values()), words)
    writer.add_pad_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_unk_token_id(3)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)


def _words(count: int, space: str) -> list[str]:
    letters = "etaoinshrdlcumwfgypbvkjxqz"
    runs = (
        first + "".join(rest)
        for n in itertools.count(1)
        for first in space + letters
        for rest in itertools.product(letters, repeat=n)
    )
    return list(itertools.islice(runs, count))


def _add_tokens(
    writer: gguf.GGUFWriter, tokens: list[str], kinds: list[TokenType], words: list[str]
) -> None:
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
