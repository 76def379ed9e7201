"""`pintpot quantize` as a user meets it."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import gguf
import numpy as np
import pytest

from pintpot.formats.quants import to_floats
from pintpot.loader import load_model, open_checkpoint
from pintpot.quantize.imatrix import read_imatrix
from pintpot.quantize.recipe import SHIPPED
from tests.oracles.drive import log_probs, random_tokens
from tests.oracles.required import import_oracle
from tests.quantize.folders import TEMPLATE, write_quantised
from tests.support.command import command
from tests.support.model_files.quantised_folder import write_sparse_folder
from tools import standin as standins

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def rows(path):
    return log_probs(open_checkpoint(path), "cpu", random_tokens(40), [40])


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_5", "llama"])
def test_a_folder_as_floats_is_the_same_model(quantize, folder, tmp_path, model_type):
    quantize("-m", folder(model_type), "-o", tmp_path / "a.gguf", "--recipe", "f32")
    before, after = open_checkpoint(folder(model_type)), open_checkpoint(tmp_path / "a.gguf")
    assert after.row_order == "gguf" and after.tensors.keys() == before.tensors.keys()
    assert (after.chat_template, after.sampling) == (TEMPLATE, {"temperature": 1, "top_k": 20})
    assert replace(after.vocabulary, kinds=0) == replace(before.vocabulary, kinds=0)
    np.testing.assert_array_equal(after.vocabulary.kinds, before.vocabulary.kinds)
    assert bool(load_model(after, mtp=True).mtp) == (model_type != "llama")
    np.testing.assert_allclose(rows(tmp_path / "a.gguf"), rows(folder(model_type)), atol=0.01)


@pytest.mark.parametrize("recipe", SHIPPED)
def test_each_recipe_runs_and_stays_near_its_source(quantize, standin, tmp_path, recipe):
    source, target = standin("tiny-llama", "f16"), tmp_path / "a.gguf"
    said = quantize(source, target, recipe)
    assert "Quantizing: 100%" in said.err and f"Wrote {target}" in said.out
    before, after = open_checkpoint(source), open_checkpoint(target)
    for name, tensor in before.tensors.items():
        weights = to_floats(tensor)
        assert np.std(to_floats(after.tensors[name]) - weights) <= 0.17 * np.std(weights)
    assert np.isfinite(rows(target)).all()


def test_fp8_scales_are_applied_and_follow_their_rows(quantize, folder, tmp_path):
    torch = import_oracle("torch")
    from safetensors.torch import load_file, save_file

    source = shutil.copytree(folder(), tmp_path / "fp8")
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_qkv.weight"))]:
        blocks = [-(-size // 128) for size in tensors[name].shape]
        tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = (0.5 + torch.rand(blocks, generator=generator)) / 100
    save_file(tensors, source / "model.safetensors")
    quantize(source, tmp_path / "a.gguf", "F32")
    expected = log_probs(open_checkpoint(source), "reference", random_tokens(40), [40])
    np.testing.assert_allclose(rows(tmp_path / "a.gguf"), expected, atol=0.01)


@pytest.mark.parametrize("form", ["fp8", "redhat", "nvidia"])
def test_a_quantised_folder_gives_the_file_that_its_floats_give(quantize, folder, tmp_path, form):
    packed, floats = write_quantised(folder(), tmp_path, form)
    assert ("quantised already (NVFP4)" in quantize(packed, tmp_path / "a").err) == (form != "fp8")
    quantize(floats, tmp_path / "b")
    found, expected = (open_checkpoint(tmp_path / name).tensors for name in "ab")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name].data, tensor.data, name)


def test_nvfp4_and_fp8_are_calibrated_as_their_floats_are(quantize, folder, text, tmp_path):
    found = []
    for source in write_quantised(folder(), tmp_path, "nvidia"):
        quantize(source, "--calibrate", text, "--chunks", 1, "--save-imatrix", source / "a")
        found.append(read_imatrix(source / "a").matrices)
    assert found[0].keys() == found[1].keys()
    for name in ("blk.0.ssm_out.weight", "blk.1.ffn_down_shexp.weight", "output.weight"):
        assert np.median(abs(found[0][name].squares / found[1][name].squares - 1)) < 0.02


def test_the_scales_of_an_nvfp4_gguf_go_into_its_weights(quantize, standin, tmp_path):
    source = standin("tiny", "nvfp4_experts")
    quantize(source, tmp_path / "a.gguf", "F32")
    before = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    after = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert after.keys() == {name for name in before if not name.endswith(".scale")}
    codes, scales = (before[f"blk.1.ffn_down_exps.{part}"] for part in ("weight", "scale"))
    expected = gguf.dequantize(codes.data, codes.tensor_type) * scales.data[:, None, None]
    np.testing.assert_array_equal(after[codes.name].data, expected)


def test_shards_merge_with_every_key_kept_and_no_second_rounding(quantize, standin, tmp_path):
    source = standin("tiny", "Q4_K", shards=3, fused=True)
    quantize(source, tmp_path / "a.gguf", "Q4_K")
    before, after = (gguf.GGUFReader(path).fields for path in (source, tmp_path / "a.gguf"))
    for key in before.keys() - {"GGUF.tensor_count", "GGUF.kv_count"}:
        if key.startswith("split."):
            assert key not in after
        else:
            assert after[key].types == before[key].types
            assert after[key].contents() == before[key].contents()
    name = "blk.7.ffn_up_exps.weight"
    stored, written = (open_checkpoint(p).tensors[name] for p in (source, tmp_path / "a.gguf"))
    np.testing.assert_array_equal(written.data, stored.data)


def test_threads_change_no_byte(quantize, folder, tmp_path):
    with mock.patch("pintpot.quantize.convert._PIECE_WEIGHTS", 1):
        quantize(folder(), tmp_path / "a", "-t", 5)
    quantize(folder(), tmp_path / "b", "-t", 1)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_dry_run_tells_all_and_writes_nothing(quantize, folder, tmp_path):
    recipe = tmp_path / "mine.toml"
    recipe.write_text('version=1\ndefault="Q5_K"\n[[rule]]\ntensors="atn_v"\ntype="Q8_0"')
    said = quantize(folder(), tmp_path / "a.gguf", recipe, "--dry-run")
    assert list(tmp_path.iterdir()) == [recipe]
    assert "ffn_down_exps 1 MiB 5 Q5_1" in " ".join(said.out.split())
    assert "Q5_1 stands in for Q5_K in 12 tensors" in said.err
    assert "Rule 1 of the recipe decides no tensor" in said.err


def test_a_type_in_the_outputs_place_is_the_recipe(quantize, folder):
    assert " as Q8_0:" in quantize(folder(), "q8_0", "--dry-run").out


def test_vram_chooses_the_mix(quantize, standin):
    said = quantize("-m", standin(), "--vram", "24GiB", "-c", 4096, "--dry-run")
    assert "fits on the GPU" in said.out and " as Q8_0:" in said.out
    assert "quantised already (IQ3_S" in said.err


def test_nothing_is_overwritten_unasked(quantize, standin, tmp_path):
    source, target = shutil.copy(standin("tiny-llama", "f16"), tmp_path), tmp_path / "a.gguf"
    target.write_text("mine")
    assert "add --force" in quantize(source, target, status=1).err
    (tmp_path / "link").symlink_to(source)
    assert "one of the inputs" in quantize(source, tmp_path / "link", "--force", status=1).err
    assert "is not a file" in quantize(source, tmp_path, "--force", status=1).err
    assert target.read_text() == "mine"
    quantize(source, target, "--force")
    assert open_checkpoint(target).architecture == "llama"


def test_a_file_that_appears_meanwhile_is_kept(quantize, folder, tmp_path):
    with mock.patch("os.fsync", lambda _: (tmp_path / "a.gguf").write_text("mine")):
        assert "appeared meanwhile" in quantize(folder(), tmp_path / "a.gguf", status=1).err
    assert (tmp_path / "a.gguf").read_text() == "mine"
    assert open_checkpoint(next(tmp_path.glob("a-*.gguf"))).architecture == "qwen35moe"


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("", "Name the model"),
        ("MODEL", "Name the file to write"),
        ("MODEL Q5_K_M", "Name the file to write"),
        ("-m MODEL a.gguf", "Give the output with -o"),
        ("MODEL a.gguf Q9", "no recipe 'Q9'"),
        ("MODEL nowhere/a.gguf", "no folder"),
        ("absent.gguf a.gguf", "no model at"),
        ("MODEL a.gguf --save-imatrix b.gguf", "Add --calibrate"),
        ("MODEL a.gguf --calibrate t --save-imatrix ./a.gguf", "the same file"),
        ("MODEL a.gguf --calibrate absent.txt", "Cannot read absent.txt"),
        ("MODEL a.gguf --calibrate MODEL", "is not text"),
        ("MODEL a.gguf --imatrix MODEL", "some other kind of GGUF"),
        ("MODEL a.gguf --chunks 0", "1 or more"),
    ],
)
def test_mistakes(quantize, standin, tmp_path, monkeypatch, words, problem):
    monkeypatch.chdir(tmp_path)
    line = [standin() if word == "MODEL" else word for word in words.split()]
    assert problem in quantize(*line, status=1).err
    assert not list(tmp_path.iterdir())


def test_space_is_checked_first(quantize, folder, tmp_path):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=100_000)):
        said = quantize(folder(), tmp_path / "a.gguf", status=1)
    assert "Make room" in said.err and "Quantizing" not in said.err


@pytest.mark.parametrize("nameless", [True, False])
def test_a_failed_write_keeps_the_old_file(quantize, folder, tmp_path, monkeypatch, nameless):
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    target = tmp_path / "a.gguf"
    quantize(folder(), target)
    old = target.read_bytes()
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert "No space left" in quantize(folder(), target, "Q8_0", "--force", status=1).err
    assert list(tmp_path.iterdir()) == [target] and target.read_bytes() == old


def test_a_nan_is_named(quantize, standin, tmp_path):
    source = shutil.copy(standin("tiny-llama", "f16"), tmp_path)
    last = gguf.GGUFReader(source, "r+").tensors[-1]
    last.data[-1, -1] = np.nan
    assert f"{last.name} holds NaN" in quantize(source, tmp_path / "a.gguf", status=1).err
    assert len(list(tmp_path.iterdir())) == 1


@linux
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(standin, tmp_path, how):
    line = command("quantize", standin("slice", "f16", sparse=True), tmp_path / "a", "Q8_0")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        assert "10%" in process.stderr.readline()
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode in (130, -signal.SIGKILL) and not list(tmp_path.iterdir())


PEAK = """
import re, sys
from pintpot.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def peak_mib(source, target):
    line = [sys.executable, "-c", PEAK, "quantize", source, target, "Q8_0", "-t", "2"]
    peak_kib = subprocess.check_output(line, text=True, stderr=subprocess.DEVNULL).split()[-1]
    target.unlink()
    return int(peak_kib) / 1024


@linux
@pytest.mark.parametrize(
    "sizes",
    [
        {"vocab": 4096, "experts": 64},
        pytest.param({}, marks=pytest.mark.full),  # the real tables and stacks of experts
    ],
    ids=["400 MB", "real sizes"],
)
def test_mapped_weights_do_not_pile_up(tmp_path, monkeypatch, sizes):
    monkeypatch.setitem(standins.SIZES, "one layer", standins.Shape(layers=1, **sizes))
    source = standins.write(tmp_path / "in.gguf", "one layer", "bf16", sparse=True)
    assert peak_mib(source, tmp_path / "out") < (160 if sizes else 400)


@linux
@pytest.mark.full
@pytest.mark.parametrize("form", ["fp8", "nvidia"])
def test_copied_experts_do_not_pile_up(tmp_path, form):
    """A stack is 256 MiB as FP8 and 144 as NVFP4, and there are six or more."""
    source = write_sparse_folder(tmp_path / "in", form, layers=2)
    assert peak_mib(source, tmp_path / "out") < 700
