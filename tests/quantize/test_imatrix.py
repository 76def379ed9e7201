"""Importance matrices: computing, storing and using them. test_llama_cpp.py has their oracle."""

import struct
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.cpu.weights import ImportanceTensor
from pintpot.formats.quants import to_floats
from pintpot.loader import load_model, open_checkpoint
from pintpot.quantize.calibrate import calibrate
from pintpot.quantize.imatrix import Imatrix, ImatrixEntry, read_imatrix
from tests.backends.gpu.steps import CAPACITY, TOKENS, feed

UP, DOWN = "blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"


def write_dat(path, means):
    parts = [struct.pack("<i", len(means))]
    for name, values in means.items():
        parts += struct.pack("<i", len(name)), name.encode(), struct.pack("<ii", 9, values.size)
        parts.append((9 * values).astype("<f4").tobytes())
    path.write_bytes(b"".join(parts))
    return path


def test_each_expert_gets_its_own_importance(quantize, folder, tmp_path):
    quantize(folder(), tmp_path / "exact", "F32")
    means = np.where(np.arange(256) % 8 == np.arange(4)[:, None], 100, 1)
    dat = write_dat(tmp_path / "a.dat", {UP.replace("_up_", "_gate_up_"): means})
    said = quantize(tmp_path / "exact", tmp_path / "a.gguf", "--imatrix", dat)
    assert "The importance matrix lacks" in said.err
    found, exact = (
        to_floats(open_checkpoint(tmp_path / n).tensors[UP]) for n in ("a.gguf", "exact")
    )
    misses = np.square(found - exact).reshape(4, -1, 8).mean(axis=1)
    assert misses.argmin(axis=1).tolist() == [0, 1, 2, 3]


def test_an_expert_that_no_token_reached_has_even_costs():
    squares = np.array([[0, 0, 0], [0, 5000, 9000]], np.float32)
    importance = Imatrix("", [], 1, {UP: ImatrixEntry(squares, np.float32([[0], [400]]))})
    unseen, seen = importance.costs(UP, (2, 7, 3))
    assert unseen[0] == unseen[1] == unseen[2] > 0
    assert 0 < seen[0] < seen[1] < seen[2]


def test_a_saved_matrix_gives_the_same_file(quantize, folder, text, tmp_path):
    saved = tmp_path / "imatrix.gguf"
    quantize(folder(), tmp_path / "a", "--calibrate", text, "--chunks", 1, "--save-imatrix", saved)
    quantize(folder(), tmp_path / "b", "--imatrix", saved)
    quantize(folder(), tmp_path / "c")
    a, b, plain = (open_checkpoint(tmp_path / name).tensors for name in "abc")
    assert all(np.array_equal(a[name].data, b[name].data) for name in a)
    for name in (UP, DOWN, "output.weight", "blk.2.ssm_out.weight", "blk.3.ffn_up_shexp.weight"):
        assert not np.array_equal(a[name].data, plain[name].data)
    assert read_imatrix(saved).matrices[DOWN].counts.sum() == 2 * 512


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_calibration_sees_the_inputs_of_a_whole_forward_pass(folder, model_type):
    checkpoint, name = open_checkpoint(folder(model_type)), "blk.3.attn_v.weight"
    observing = ImportanceTensor.of(checkpoint.tensors[name])
    model = load_model(replace(checkpoint, tensors={**checkpoint.tensors, name: observing}))
    feed(CpuBackend(model, CAPACITY, 1), [64])
    found = calibrate(checkpoint, [TOKENS[:64]], "", 1, lambda _: None)
    np.testing.assert_allclose(found.matrices[name].squares, observing.squares, rtol=1e-3)


def test_a_fused_matrixs_inputs_are_those_of_its_parts(tmp_path):
    wholes = {"blk.0.attn_qkv_gate": 1, "blk.0.ssm_beta_alpha": 2, "blk.3.attn_qkv": 3}
    means = {f"{name}.weight": np.full(256, mean) for name, mean in wholes.items()}
    importance = read_imatrix(write_dat(tmp_path / "a.dat", means))
    parts = ("0.attn_qkv", "0.attn_gate", "0.ssm_alpha", "3.attn_q", "3.attn_v")
    found = [importance.find(f"blk.{part}.weight").squares[0, 0] for part in parts]
    assert [each / found[0] for each in found] == [1, 1, 2, 3, 3]
    assert importance.find("blk.0.ssm_out.weight") is None


def test_a_text_as_people_save_it(quantize, folder, tmp_path):
    words = "One line, and then another.\n" * 4
    (tmp_path / "a.txt").write_text(words)
    (tmp_path / "b.txt").write_text(words, "utf-16", newline="\r\n")
    (tmp_path / "c.txt").write_text(words, "utf-8-sig")
    found = []
    for name in "abc":
        path = tmp_path / name
        quantize(folder("llama"), "--calibrate", f"{path}.txt", "--save-imatrix", path)
        found.append(read_imatrix(path).matrices["token_embd.weight"].squares.tolist())
    assert found[0] == found[1] == found[2]


def test_more_chunks_than_ram_holds_are_refused(quantize, folder, text, tmp_path):
    words = folder(), "--calibrate", text, "--save-imatrix", tmp_path / "a", "--chunks", 10**9
    machine = mock.Mock(available_ram=512 * 256 * 4)
    with mock.patch("pintpot.quantize.calibrate.probe", return_value=machine):
        assert "Lower --chunks" in quantize(*words, status=1).err


@pytest.mark.parametrize(
    ("means", "cut", "problem"),
    [
        ({UP: np.ones(100)}, 0, f"100 values for {UP}, which needs 1,024"),
        ({"other": np.ones(100)}, 0, "names none of the model's tensors"),
        ({UP: np.full(1024, np.nan)}, 0, "NaN"),
        ({UP: np.ones(1024)}, 5, "truncated"),
    ],
)
def test_bad_matrices(quantize, folder, tmp_path, means, cut, problem):
    dat = write_dat(tmp_path / "a.dat", means)
    dat.write_bytes(dat.read_bytes()[: -cut or None])
    assert problem in quantize(folder(), tmp_path / "a.gguf", "--imatrix", dat, status=1).err
