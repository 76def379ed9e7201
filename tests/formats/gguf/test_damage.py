"""Whatever a GGUF's bytes are, opening it gives tensors inside the file, or a ModelError."""

import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pintpot.errors import ModelError
from pintpot.formats.quants import QUANT_TYPES
from pintpot.loader import open_checkpoint


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def key(name: str, kind: int, value: bytes) -> bytes:
    return string(name) + struct.pack("<I", kind) + value


def tensor(name="token_embd.weight", sizes=(32, 2), kind=8, offset=0) -> bytes:
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file(*tensors: bytes, keys=(), data=256) -> bytes:
    keys = [key("general.architecture", 8, string("llama")), *keys]
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


VALID = file(
    tensor(),
    tensor("blk.0.ffn_gate_up_exps.weight", (4, 2, 2), kind=0, offset=96),
    keys=[
        key("general.alignment", 4, struct.pack("<I", 32)),
        key("llama.rope.dimension_sections", 9, struct.pack("<IQ2i", 5, 2, 11, 10)),
        key("tokenizer.ggml.model", 8, string("gpt2")),
        key("tokenizer.ggml.tokens", 9, struct.pack("<IQ", 8, 2) + string("a") + string("b")),
        key("tokenizer.ggml.token_type", 9, struct.pack("<IQ2i", 5, 2, 1, 1)),
        key("tokenizer.ggml.eos_token_id", 4, struct.pack("<I", 1)),
    ],
    data=160,
)

CASES = {
    "is empty": b"",
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML page.*/resolve/": b"\n<!DOCTYPE html>\n<html>",
    "not a GGUF": b"PK\3\4" + bytes(40),
    "GGUF version 1": b"GGUF\1\0\0\0" + bytes(40),
    "big-endian": b"GGUF\0\0\0\3" + bytes(40),
    "ends inside its header": VALID[:100],
    "truncated.* 7 are missing": VALID[:-7],
    "claims 1,099,511,627,776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0),
    "IQ4_KS, which only the ik_llama.cpp fork reads": file(tensor(kind=144)),
    "Q1_0, which pintpot does not read": file(tensor(kind=41)),
    "do not show it to be FP8.*another fork": file(tensor(kind=43, sizes=(32, 1))),
    "do not show it to be TQ3_1S or TQ4_1S": file(tensor(kind=45)),
    "unknown type 999": file(tensor(kind=999)),
    "5 dimensions": file(tensor(sizes=(32, 1, 1, 1, 1))),
    r"shape \[0, 32\]": file(tensor(sizes=(32, 0))),
    "not whole Q8_0 blocks": file(tensor(sizes=(33, 2))),
    "ends at byte": file(tensor(sizes=(1 << 30,) * 4)),
    "not aligned": file(tensor(offset=2)),
    "overlaps": file(tensor(), tensor("b", offset=64)),
    "appears twice": file(tensor(), tensor(offset=96)),
    "alignment": file(tensor(), keys=[key("general.alignment", 4, bytes(4))]),
    "too long": file(keys=[key("a", 9, struct.pack("<IQ", 8, 1 << 60))]),
    "nested too deeply": file(keys=[key("a", 9, struct.pack("<IQ", 9, 1) * 2000)]),
    "impossibly large": file(keys=[key("a", 9, struct.pack("<IQQ", 8, 2, 2**64 - 1))]),
}


@pytest.mark.parametrize("message", CASES)
def test_each_fault_has_its_message(tmp_path, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(CASES[message])
    with pytest.raises(ModelError) as caught:
        open_checkpoint(path)
    assert str(path) in str(caught.value)
    caught.value.args = (str(caught.value).replace(str(path), ""),)  # it holds the test's name
    caught.match(message)
    is_cut_short = any(sign in message for sign in ("empty", "ends inside", "truncated"))
    assert ("download it again" in str(caught.value).lower()) == is_cut_short


def test_every_truncation_is_reported_as_one(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(VALID)
    assert len(open_checkpoint(path).tensors) == 3
    for size in range(len(VALID) - 1, 0, -1):
        os.truncate(path, size)
        with pytest.raises(ModelError, match="is truncated"):
            open_checkpoint(path)


EDGES = [0, 1, 8, 9, 2**31 - 1, 2**31, 2**32, 2**63, 2**64 - 1]
PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from([struct.pack("<Q", n) for n in EDGES])


@settings(max_examples=1000)
@given(st.lists(st.tuples(st.integers(0, len(VALID) - 160), PATCHES), min_size=1, max_size=3))
def test_a_mutated_header_is_refused_or_stays_in_bounds(tmp_path_factory, patches):
    data = bytearray(VALID)
    for at, patch in patches:
        data[at : at + len(patch)] = patch
    path = tmp_path_factory.getbasetemp() / "mutated.gguf"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        checkpoint = open_checkpoint(path)
    except ModelError:
        return
    for found in checkpoint.tensors.values():
        kind = QUANT_TYPES[found.type]
        assert found.shape[-1] % kind.block_weights == 0
        assert found.data.shape == (*found.shape[:-1], kind.row_bytes(found.shape[-1]))
    assert sum(len(found.data.tobytes()) for found in checkpoint.tensors.values()) < len(data)


ODD_STRINGS = [b"", b"\0", b"a\0\0b", b"\xe4\xb8", b"x" * 256, b"y" * 200_000, string("inner")]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.binary() | st.sampled_from(ODD_STRINGS), st.sampled_from([0, 9000]))))
def test_strings_read_in_runs_are_those_read_one_by_one(tmp_path_factory, pieces):
    items = [item for odd, plain in pieces[:4] for item in [odd, *["Ġwörd".encode()] * plain]]
    array = b"".join(struct.pack("<Q", len(item)) + item for item in items)
    path = tmp_path_factory.mktemp("strings") / "model.gguf"
    keys = [key("llama.a", 9, struct.pack("<IQ", 8, len(items)) + array), key("llama.b", 0, b"\7")]
    path.write_bytes(file(keys=keys))
    expected = [item.decode(errors="replace") for item in items]
    assert open_checkpoint(path).hyperparameters == {"a": expected, "b": 7}
