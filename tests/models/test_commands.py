"""The commands, on each family that is not Qwen3.6's shape."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pintpot.cli import main
from pintpot.formats.files import copy_to_ram
from pintpot.loader import load_model, open_checkpoint
from pintpot.quantize.imatrix import read_imatrix
from tests.loader.test_local import run
from tests.support.model_files.gguf_edit import rewrite
from tests.support.paths import ROOT

SIZES = ["tiny-gemma4", "tiny-gpt-oss", "tiny-qwen3next", "tiny-qwen3moe"]


@pytest.mark.full
@pytest.mark.parametrize("size", SIZES)
def test_run_answers_alike_with_and_without_a_mapped_file(standin, capsys, size):
    answers = []
    for flags in ([], ["--no-mmap"]):
        words = ["run", "-m", str(standin(size, "ud_iq4_xs")), "-p", "Hello", "-n", "8", "-t", "1"]
        assert main([*words, "-c", "512", "--temp", "0", "--reasoning-format", "none", *flags]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0].strip() and answers[0] == answers[1]


def test_a_matrix_that_is_copied_to_ram_takes_its_bias_along(standin):
    checkpoint = open_checkpoint(standin("tiny-gpt-oss", "q8_0"))
    mapped = load_model(checkpoint).layers[0].mixer.query
    tensors = {**checkpoint.tensors, mapped.name: copy_to_ram(mapped)}
    copied = load_model(replace(checkpoint, tensors=tensors)).layers[0].mixer.query
    np.testing.assert_array_equal(copied.bias, mapped.bias)
    assert not np.shares_memory(copied.bias, mapped.bias)


@pytest.mark.parametrize("size", ["tiny-gemma4", "tiny-gpt-oss"])
def test_the_headers_on_the_hub_give_the_plan_that_the_file_does(hub, standin, capsys, size):
    hub.repos["a/b"] = {"M-Q8_0.gguf": standin(size, "q8_0").read_bytes()}
    plans = []
    for model in ("a/b:Q8_0", str(standin(size, "q8_0"))):
        assert main(["plan", "-m", model, "--device", "cpu", "--ram", "8GiB", "--json"]) == 0
        plans.append(json.loads(capsys.readouterr().out)["memory"])
    assert plans[0] == plans[1]


def test_another_architecture_is_refused_before_the_download(
    hub, standin, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("pintpot.loader.remote_headers.CHECKED_FROM_BYTES", 0)
    keys = {"general.architecture": "qwen4exp"}
    data = rewrite(standin("tiny-gpt-oss", "f32"), tmp_path / "a.gguf", keys).read_bytes()
    hub.repos["a/b"] = {"M-Q8_0.gguf": data}
    assert main(["run", "-m", "a/b:Q8_0", "-p", "Hello"]) == 1
    listed = "qwen35moe, qwen35, qwen3next, qwen3moe, qwen3, gemma4, gpt-oss, llama"
    assert listed in capsys.readouterr().err
    assert hub.bytes_sent < len(data) / 10


@pytest.mark.full
@pytest.mark.parametrize("size", SIZES)
def test_quantize_calibrates_and_keeps_the_model(standin, tmp_path, size):
    source, out, saved = standin(size, "f16"), tmp_path / "out.gguf", tmp_path / "imatrix.gguf"
    (text := tmp_path / "text").write_bytes((ROOT / "tests/oracles/page.txt").read_bytes() * 3)
    flags = ["--calibrate", str(text), "--chunks", "1", "--save-imatrix", str(saved), "-t", "1"]
    assert main(["quantize", str(source), str(out), "Q8_0", *flags]) == 0
    assert read_imatrix(saved).find("blk.1.ffn_down_exps.weight").counts.sum() > 0
    written = open_checkpoint(out)
    assert {each.type for name, each in written.tensors.items() if "bias" in name} <= {"F32"}
    found, expected = run(written), run(open_checkpoint(source))
    assert np.corrcoef(found[0], expected[0])[0, 1] > 0.98
