"""Real vocabularies against llama.cpp, from a GGUF and from the same as a tokenizer.json."""

import json
import random
import subprocess
import unicodedata

import pytest
from gguf import TokenType

from pintpot.chat import Tokenizer
from pintpot.formats.gguf.reader import open_gguf
from pintpot.formats.hf.tokenizer import read_vocabulary
from tests.oracles import llama_cpp
from tests.support.paths import ROOT

pytestmark = pytest.mark.full

SPECS = {
    "gemma-4": {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
        "model": {"byte_fallback": True},
    },
    "qwen2": {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "'ll"}}, "model": {}},
}
PARTS = [*" \n\t\r/>.\u2581\x00中😀é", "   ", "\n\n", "> </", "2026", "'LL", "Hello", " the", "<b>"]
PARTS += ["привет", "नमस्ते", "\U0001fae8", "<0x41>", "<|turn>", "<|im_end|>", "\n" * 40, " " * 70]


def corpus():
    pages = (path.read_text("utf-8") for path in sorted((ROOT / "docs/reference").glob("*.md")))
    odd = "".join(random.Random(0).choices(PARTS, k=20_000))
    runs = "a".join("\n" * count for count in range(70))
    return unicodedata.normalize("NFC", "".join(pages) + odd + runs)  # llama.cpp leaves that out


def llama_cpp_tokens(path, text, folder):
    (folder / "text").write_bytes(text.encode())
    command = [llama_cpp.program("llama-tokenize"), "-m", path, "-f", folder / "text"]
    flags = ["--ids", "--no-bos", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run([*command, *flags], capture_output=True, check=True).stdout)


@pytest.mark.parametrize("name", SPECS)
def test_the_tokens_are_llama_cpps(name, tmp_path):
    vocabulary = open_gguf(path := llama_cpp.model_file(f"ggml-vocab-{name}.gguf"), True).vocabulary
    ours, text = Tokenizer(vocabulary, size := len(vocabulary.tokens)), corpus()
    separator, answers = "\n__ggml_vocab_test__\n", path.with_suffix(".gguf.out").read_text()
    cases = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator)
    for case, ids in zip(cases.split(separator), answers.splitlines(), strict=True):
        assert ours.encode(case, special=False) == list(map(int, ids.split()))
    tokens = ours.encode(text)
    assert tokens == llama_cpp_tokens(path, text, tmp_path)
    assert ours.decode(tokens) == text.replace("\u2581", " " if name == "gemma-4" else "\u2581")
    print(f"{name}: {len(answers.splitlines())} cases, and {len(tokens)} tokens")

    added = [
        {
            "id": token,
            "content": text,
            "special": bool(vocabulary.kinds[token] == TokenType.CONTROL or name == "gemma-4"),
        }
        for text, token in ours.added.items()
    ]
    ids = {token: number for number, token in enumerate(vocabulary.tokens)}
    model = SPECS[name]["model"] | {
        "vocab": ids,
        "merges": [m.split(" ") for m in vocabulary.merges],
    }
    spec = SPECS[name] | {"model": model, "added_tokens": added}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    from_json = Tokenizer(read_vocabulary(tmp_path, None, size, {}), size)
    assert from_json.encode(text) == tokens and from_json.stop_ids == ours.stop_ids
