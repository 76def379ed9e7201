"""Merged tensors, and types 42 and 43, against a llama.cpp that is new enough to read them."""

import numpy as np
import pytest

from pintpot.formats.gguf.metadata import model_metadata
from pintpot.formats.gguf.writer import GgufWriter, TensorEntry
from pintpot.formats.quants import to_floats
from pintpot.loader import open_checkpoint
from tests.oracles import llama_cpp
from tests.oracles.drive import DEVICES, log_probs, log_softmax, median_errors, random_tokens
from tests.support.model_files.layouts import fuse_projections

pytestmark = pytest.mark.full


def their_log_probs(path):
    return log_softmax(llama_cpp.newer_logits(path, random_tokens().tolist()))


def worst(found, truth):
    return max(median_errors(found, truth).values())


def check(path, twin):
    """`twin` has the same weights in float32, as pintpot reads them."""
    truth = their_log_probs(twin)
    own = worst(their_log_probs(path), truth)
    assert own < 0.1, "llama.cpp reads other weights from that file"
    for device in DEVICES:
        error = worst(log_probs(open_checkpoint(path), device, random_tokens()), truth)
        print(f"{device}: {error:.4f}; llama.cpp {own:.4f}")
        assert error <= max(1.5 * own, 0.01)


def written(path, checkpoint, convert):
    """`convert(tensor)` gives the name, type, shape and data of each that takes its place."""
    stored = [each for tensor in checkpoint.tensors.values() for each in convert(tensor)]
    writer = GgufWriter(model_metadata(checkpoint, 0), [TensorEntry(*each[:3]) for each in stored])
    with path.open("wb") as file:
        writer.write(file, ([each[3]] for each in stored))
    return path


def as_floats(tensor):
    yield tensor.name, "F32", tensor.shape, to_floats(tensor)


def as_q2_0(tensor):
    blocks = to_floats(tensor).reshape(-1, 64)
    scales = (1.2 * blocks.std(axis=1, keepdims=True)).astype("<f2")
    codes = np.clip(np.rint(blocks / scales) + 1, 0, 3).astype(np.uint8).reshape(-1, 16, 4)
    packed = (codes << np.uint8([0, 2, 4, 6])).sum(axis=2, dtype=np.uint8)
    yield tensor.name, "Q2_0", tensor.shape, np.hstack([scales.view(np.uint8), packed])


def as_fp8(tensor):
    """With a scale for the tensor, or a different one for each expert."""
    values = to_floats(tensor)
    scales = np.abs(values).max(axis=(-2, -1), keepdims=True) / 256
    scales *= np.linspace(1, 3, scales.size, dtype=np.float32).reshape(scales.shape)
    halves = (values / scales / 256).astype(np.float16).view(np.uint16)
    codes = (halves >> 8 & 0x80 | halves >> 7 & 0x7F).astype(np.uint8)
    yield tensor.name, "FP8", tensor.shape, codes
    yield tensor.name.replace("weight", "scale"), "F32", (scales.size,), scales


@pytest.mark.parametrize("size", ["tiny-dense", "tiny"])
@pytest.mark.parametrize("encode", [as_q2_0, as_fp8])
def test_each_newer_type(standin, tmp_path, size, encode):
    roles = "attn_q", "attn_qkv", "attn_output", "ssm_out", "ffn_up", "ffn_down", "ffn_down_exps"

    def convert(tensor):
        return (encode if tensor.name.split(".")[-2] in roles else as_floats)(tensor)

    path = written(tmp_path / "new.gguf", open_checkpoint(standin(size, "f32")), convert)
    check(path, written(tmp_path / "twin.gguf", open_checkpoint(path), as_floats))


def test_merged_tensors(standin, tmp_path):
    apart = standin("tiny-dense", "f32")
    check(fuse_projections(apart, tmp_path / "merged.gguf"), apart)
