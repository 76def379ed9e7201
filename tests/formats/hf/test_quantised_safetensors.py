"""FP8 and NVFP4 folders. tests/oracles checks the published forms by their logits."""

import json
import math

import numpy as np
import psutil
import pytest

from pintpot.core.tensor import materialized
from pintpot.errors import ModelError
from pintpot.formats import dequantize
from pintpot.formats.files import release_pages
from pintpot.formats.quants import to_floats
from pintpot.loader import load_model, open_checkpoint, open_headers
from tests.formats.hf.test_safetensors import QWEN
from tests.support.model_files.quantised_folder import write_sparse_folder

UP, EXPERTS = "model.layers.0.mlp.up_proj.", "model.layers.0.mlp.experts."
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def codes(*shape, dtype="F8_E4M3"):
    return dtype, np.random.default_rng(0).integers(
        256 if dtype == "U8" else 127, size=shape, dtype=np.uint8
    )


def floats(*shape):
    return "F32", np.arange(1, 1 + math.prod(shape), dtype=np.float32).reshape(shape)


def write(folder, tensors, **quantisation):
    header, data = {}, b""
    for name, (dtype, values) in ({"embed_tokens.weight": floats(8, 64)} | tensors).items():
        offsets = len(data), len(data) + values.nbytes
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode().ljust(2040)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(QWEN | {"quantization_config": quantisation}))
    return folder


def nvfp4(module, rows, columns):
    return {
        f"{module}weight": codes(rows, columns // 2, dtype="U8"),
        f"{module}weight_scale": codes(rows, columns // 16),
        f"{module}weight_scale_2": ("F32", np.array(0.25, np.float32)),
    }


def test_fp8_has_its_range_and_subnormals():
    found = dequantize(np.array([0x01, 0x07, 0x08, 0x38, 0x7E, 0xFE, 0x7F], np.uint8), "FP8")
    np.testing.assert_array_equal(found, [2**-9, 7 * 2**-9, 2**-6, 1, 448, -448, np.nan])


@pytest.mark.parametrize(
    ("grid", "block", "stated", "kind"),
    [
        ((2, 3), (128, 128), None, "FP8"),
        ((3, 5), (64, 64), [64, 64], "FP8"),
        ((130, 1), (1, 320), None, "FP8"),
        ((130,), (1, 320), None, "FP8"),
        ((), (130, 320), None, "FP8"),
        ((9, 20), (16, 16), [16, 16], "F32"),
    ],
)
def test_fp8_scales_by_block_by_row_or_whole(tmp_path, grid, block, stated, kind):
    weight, scale = codes(130, 320), floats(*grid)
    stored = {f"{UP}weight": weight, f"{UP}weight_scale": scale, f"{UP}input_scale": floats()}
    folder = write(tmp_path, stored, quant_method="fp8", weight_block_size=stated)
    tensor = open_checkpoint(folder).tensors["blk.0.ffn_up.weight"]
    factors = np.kron(scale[1].reshape(-(-130 // block[0]), -1), np.ones(block))[:130, :320]
    np.testing.assert_allclose(to_floats(tensor), dequantize(weight[1], "FP8") * factors, rtol=1e-6)
    assert (tensor.type, tensor.lazy is None) == (kind, kind == "FP8")


def test_stacked_fp8_experts_split_with_their_scales(tmp_path):
    weight, scale = codes(2, 192, 128), floats(2, 2, 1)
    stored = {f"{EXPERTS}gate_up_proj": weight, f"{EXPERTS}gate_up_proj_scale_inv": scale}
    tensors = open_checkpoint(write(tmp_path, stored)).tensors
    halves = [to_floats(tensors[f"blk.0.ffn_{part}_exps.weight"]) for part in ("gate", "up")]
    expected = dequantize(weight[1], "FP8") * scale[1].repeat(128, axis=1)[:, :192]
    np.testing.assert_array_equal(np.concatenate(halves, axis=1), expected)


@pytest.mark.parametrize(("columns", "kind"), [(128, "NVFP4"), (48, "F32")])
def test_nvfp4_is_copied_only_while_it_is_needed(tmp_path, columns, kind):
    stored = nvfp4(f"{EXPERTS}0.up_proj.", 4, columns)
    packed, scales, _ = (values for _, values in stored.values())
    values = E2M1[np.stack([packed & 15, packed >> 4], axis=-1).reshape(4, -1)]
    expected = values * dequantize(scales, "FP8").repeat(16, axis=1) / 4
    tensor = open_headers(write(tmp_path, stored)).tensors["blk.0.ffn_up_exps.weight"]
    assert (tensor.type, tensor.data.any()) == (kind, False)
    with materialized([tensor]):
        with materialized([tensor]):
            release_pages(tensor.data)
        np.testing.assert_array_equal(to_floats(tensor, 0), expected)
    assert not tensor.data.any()


FAULTS = {
    "has scales and no weights": {f"{UP}weight_scale": floats(1)},
    "has no scales": {f"{UP}weight": codes(4, 64)},
    r"weight_scale has the shape \[3, 1\]": {
        f"{UP}weight": codes(4, 64),
        f"{UP}weight_scale": floats(3, 1),
    },
    r"weight_scale has the shape \[4, 2\]": nvfp4(UP, 4, 64) | {f"{UP}weight_scale": codes(4, 2)},
    r"weight_scale_2 has the shape \[2\]": nvfp4(UP, 4, 64) | {f"{UP}weight_scale_2": floats(2)},
    "NaN or infinity": nvfp4(UP, 4, 64) | {f"{UP}weight_scale_2": ("F32", np.float32([np.inf]))},
    "neither FP8 nor NVFP4": nvfp4(UP, 4, 64) | {f"{UP}weight_scale": codes(4, 4, dtype="U8")},
    "twice": nvfp4(UP, 4, 64) | {f"{UP}weight_packed": codes(4, 32, dtype="U8")},
    "does not know.*zero_point": nvfp4(UP, 4, 64) | {f"{UP}weight_zero_point": floats(4, 4)},
    "differ in type": nvfp4(f"{EXPERTS}0.up_proj.", 4, 64)
    | {f"{EXPERTS}1.up_proj.weight": floats(4, 64)},
    "F8_E5M2 weights": {f"{UP}weight": codes(4, 64, dtype="F8_E5M2")},
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_has_its_message(tmp_path, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(write(tmp_path, FAULTS[message]))


def test_an_incomplete_draft_layer_is_left_out(tmp_path):
    stored = {"mtp.fc.weight": floats(64, 128), "mtp.layers.0.mlp.gate.weight": codes(4, 64)}
    checkpoint = open_checkpoint(write(tmp_path, stored))
    assert list(checkpoint.tensors) == ["token_embd.weight"]
    assert checkpoint.hyperparameters["block_count"] == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("form", "count", "gigabytes"),
    [("fp8", 64_196, 37.46), ("redhat", None, 25.04), ("nvidia", 124_468, 23.42)],
)
def test_the_published_folders_are_planned_at_their_stored_size(tmp_path, form, count, gigabytes):
    """The counts and sizes include a vision encoder of 333 tensors and 0.89 GB."""
    path = write_sparse_folder(tmp_path, form) / "model.safetensors"
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    if count:
        assert len(entries) == count - 333
    else:  # only this much is published
        assert sum(name.endswith("weight_packed") for name in entries) == 30_880
    before = psutil.Process().memory_info().rss
    checkpoint = open_headers(tmp_path)
    assert load_model(checkpoint).vocab_size == 248_320
    held = sum(tensor.data.nbytes for tensor in checkpoint.tensors.values())
    assert held / 1e9 == pytest.approx(gigabytes - 0.89, abs=0.03)
    assert psutil.Process().memory_info().rss - before < 1 << 30
