"""GGUFs in which llama.cpp's converter has fused the matrices that read one input."""

import numpy as np
import pytest

from pintpot.cli import main
from pintpot.errors import ModelError
from pintpot.formats.files import backing_files
from pintpot.loader import load_model, open_checkpoint
from tests.loader.test_local import run
from tests.support.model_files.gguf_edit import rewrite
from tests.support.model_files.layouts import fuse_projections


@pytest.mark.parametrize(
    ("size", "mix", "options", "wholes"),
    [
        ("tiny-dense", "q8_0", {}, ("attn_qkv_gate", "ssm_beta_alpha")),
        ("tiny-dense", "q6_k", {"quantised_small": True}, ("ssm_beta_alpha", "attn_qkv")),
        ("tiny", "ud_iq4_xs", {"mtp": True}, ("attn_qkv_gate", "ssm_beta_alpha", "attn_qkv")),
        ("tiny-llama", "q8_0", {}, ("attn_qkv",)),
    ],
)
def test_the_parts_are_views_and_give_the_same_logits(
    standin, tmp_path, size, mix, options, wholes
):
    source = standin(size, mix, **options)
    path = fuse_projections(source, tmp_path / "merged.gguf", wholes)
    assert all(f".{whole}.weight".encode() in path.read_bytes() for whole in wholes)
    usual, found = open_checkpoint(source), open_checkpoint(path)
    assert found.tensors.keys() == usual.tensors.keys()
    for name, tensor in found.tensors.items():
        assert tensor.data.tobytes() == usual.tensors[name].data.tobytes(), name
        assert backing_files([tensor]) == found.files
    np.testing.assert_array_equal(run(found), run(usual))
    assert bool(load_model(found, mtp=True).mtp) == ("mtp" in options)


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("blk.0.attn_qkv_gate.weight", 768, r"attn_qkv_gate.weight has the shape \[768, 256\]"),
        ("blk.0.ssm_beta_alpha.weight", 11, r"ssm_beta.weight has the shape \[5, 256\]"),
        ("blk.3.attn_qkv.weight", 2048, r"attn_q.weight has the shape \[1024, 256\]"),
    ],
)
def test_a_fused_tensor_of_the_wrong_height_is_refused(standin, tmp_path, name, rows, message):
    def cut(stored):
        return stored | {name: (stored[name][0][:rows], stored[name][1])}

    path = rewrite(fuse_projections(standin(), tmp_path / "a.gguf"), tmp_path / "b.gguf", edit=cut)
    with pytest.raises(ModelError, match=message):
        load_model(open_checkpoint(path))


def test_a_tensor_that_is_both_fused_and_separate_is_refused(standin, tmp_path):
    def both(stored):
        return stored | {"blk.0.ssm_beta_alpha.weight": stored["blk.0.attn_gate.weight"]}

    with pytest.raises(ModelError, match="both merged and apart"):
        open_checkpoint(rewrite(standin(), tmp_path / "both.gguf", edit=both))


def test_quantize_writes_the_parts(standin, tmp_path):
    source, out = standin("tiny-dense", "q8_0"), tmp_path / "out.gguf"
    assert (
        main(["quantize", str(fuse_projections(source, tmp_path / "in.gguf")), str(out), "Q8_0"])
        == 0
    )
    assert b"attn_qkv_gate" not in out.read_bytes()
    name = "blk.3.attn_k.weight"
    written, usual = (open_checkpoint(path).tensors[name].data for path in (out, source))
    np.testing.assert_array_equal(written, usual)
