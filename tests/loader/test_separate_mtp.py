"""An MTP layer that is stored apart is the layer that the whole file would have held."""

import os
import shutil
from contextlib import closing

import numpy as np
import pytest

from pintpot import LLM
from pintpot.cli import main
from pintpot.core.step import Span
from pintpot.errors import ModelError, PintpotError
from pintpot.formats.quants import to_floats
from pintpot.loader import load_model, open_checkpoint, open_headers, resolve_model, with_mtp
from pintpot.loader.local import has_mtp
from pintpot.options import Options
from pintpot.options.declared import SpeculationOptions
from pintpot.plan.planner import plan_for
from pintpot.runtime.loading import load_backend
from tests.support.model_files.gguf_edit import rewrite
from tests.support.model_files.layouts import as_ollama, mtp_alone, without_mtp


@pytest.fixture
def whole(standin):
    return standin(mtp=True)


@pytest.fixture
def model(whole, tmp_path):
    return without_mtp(whole, tmp_path / "Tiny3.6-Q4_K_M.gguf")


def attached(path, **fields):
    return with_mtp(str(path), SpeculationOptions(**fields), open_headers(path), download=False)


def plan(path, **fields):
    return plan_for(Options.of(str(path), device="cpu", ctx_size=256, ram=8 << 30, **fields))


def assert_same_weights(found, expected):
    assert found.hyperparameters == expected.hyperparameters
    assert found.tensors.keys() == expected.tensors.keys()
    for name in (name for name in found.tensors if name.startswith("blk.8.")):
        ours, theirs = to_floats(found.tensors[name]), to_floats(expected.tensors[name])
        np.testing.assert_allclose(ours, theirs, rtol=2**-23, err_msg=name)  # (x - 1) + 1


def drafted(path, **fields):
    options = Options.of(str(path), device="cpu", ctx_size=256, spec_type="mtp", **fields)
    tokens, pages = np.arange(13, dtype=np.int32), np.zeros(1, np.int32)
    with closing(load_backend(options).backend) as backend:
        backend.step([Span(tokens[:12], 0, pages, 0)])
        return backend.draft([Span(tokens[12:], 12, pages, 0)], [3])[0].tokens.tolist()


@pytest.mark.parametrize(
    ("name", "with_head"), [("mtp-Tiny3.6-Q4_0.gguf", True), ("MTP/mtp-shared-Q8_0.gguf", False)]
)
def test_a_file_beside_the_model_is_attached(whole, model, name, with_head):
    file = mtp_alone(whole, model.parent / name, with_head)
    checkpoint = attached(model)
    assert_same_weights(checkpoint, open_checkpoint(whole))
    assert [each.path for each in checkpoint.files] == [model, file]
    assert resolve_model(str(model.parent)) == model
    planned = plan(model)
    assert planned.weights.mtp and planned.fit.memories == plan(whole).fit.memories
    assert planned.flags["spec_draft_model"] == str(file)  # so that an export keeps it


@pytest.mark.parametrize("mmap", [True, False])
def test_a_layer_that_is_apart_drafts(whole, model, tmp_path, mmap):
    expected = drafted(whole)
    assert len(expected) == 3
    assert drafted(as_ollama(whole, tmp_path / "ollama"), mmap=mmap) == expected
    mtp_alone(whole, model.with_name("mtp-Q4_0.gguf"))
    assert drafted(model, mmap=mmap) == expected


def test_writing_to_the_file_is_noticed(whole, model):
    file = mtp_alone(whole, model.with_name("mtp-Q4_0.gguf"))
    with LLM(str(model), device="cpu", ctx_size=256, spec_type="mtp") as llm:
        os.truncate(file, 100)
        with pytest.raises(PintpotError, match=r"mtp-Q4_0\.gguf was cut short"):
            llm.generate([5, 6, 7], max_tokens=6)


def test_the_file_for_this_model_and_quant_is_chosen(whole, model):
    names = ["mtp-Tiny3.5-Q8_0", "mtp-Tiny3.6-BF16", "mtp-Tiny3.6-Q2_K", "mtp-Tiny3.6-Q8_0"]
    files = [mtp_alone(whole, model.with_name(f"{name}.gguf")) for name in names]
    shutil.copy(whole, model.with_name("MTP-Tiny3.6-Q6_K.gguf"))  # a model, whatever its name
    assert attached(model).mtp_file == attached(model, spec_type="none").mtp_file == files[-1]
    assert attached(model, spec_draft_model=str(files[0])).mtp_file == files[0]


def test_a_model_that_has_the_layer_keeps_its_own(whole, tmp_path):
    path = shutil.copy(whole, tmp_path / "Tiny.gguf")
    file = mtp_alone(whole, tmp_path / "mtp-Tiny.gguf")
    assert attached(path).mtp_file is None
    assert attached(path, spec_draft_model=str(file)).mtp_file == file
    planned = plan(path, spec_draft_model=str(tmp_path / "mtp-lost.gguf"), spec_type="mtp")
    assert planned.weights.mtp and "mtp-lost.gguf is missing" in planned.warnings[0]


def test_another_models_layer_is_passed_over(standin, model):
    file = mtp_alone(standin("tiny-dense", "q8_0", mtp=True), model.with_name("mtp-Dense.gguf"))
    assert (plan(model).weights.mtp, plan(model).warnings) == (False, ())
    assert "a model of other sizes" in plan(model, spec_draft_model=str(file)).warnings[0]


@pytest.mark.parametrize("fault", ["is truncated", "no tensor blk.8.attn_k"])
def test_a_damaged_file_stops_only_those_who_ask_for_it(whole, model, tmp_path, fault):
    lacking = rewrite(whole, tmp_path / "lacking", rename=lambda n: n.replace("8.attn_k.", "8.x."))
    file = mtp_alone(lacking, model.with_name("mtp-Tiny3.6-Q4_0.gguf"))
    if fault == "is truncated":
        os.truncate(file, file.stat().st_size // 2)
    (warning,) = plan(model).warnings
    assert warning.startswith(f"The MTP layer is not used. {file}") and fault in warning
    assert plan(model, spec_type="ngram").warnings == ()
    with pytest.raises(ModelError, match=fault):
        plan(model, spec_type="mtp")


def test_the_flag_and_the_exports(whole, model, tmp_path, capsys):
    file = mtp_alone(whole, tmp_path / "elsewhere" / "Tiny-MTP-only.gguf")
    flags = ["-m", str(model), "-md", str(file), "--device", "cpu", "-c", "256"]
    assert main(["export", "compose", *flags]) == 0
    assert f'"{file}", read_only: true' in capsys.readouterr().out
    assert main(["export", "llama.cpp", *flags, "--spec-type", "draft-mtp"]) == 0
    assert f"--spec-draft-model {file}" in capsys.readouterr().out
    assert main(["plan", "-m", str(model), "-md", "dflash-Tiny.gguf", "--device", "cpu"]) == 0
    assert "-md: not supported" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ("tiny", {}),
        ("tiny", {"stacked": True, "has_ones": True}),
        ("tiny-dense", {"architecture": "qwen35"}),
    ],
)
def test_ollamas_layer_is_attached(standin, tmp_path, size, options):
    source = standin(size, mtp=True)
    checkpoint = open_checkpoint(as_ollama(source, tmp_path / "blob", **options))
    assert_same_weights(checkpoint, open_checkpoint(source))
    assert load_model(checkpoint, mtp=True).mtp
    assert checkpoint.mappable  # the model can still be read from disk as it runs


def test_ollamas_layer_survives_quantize(whole, tmp_path):
    source, out = as_ollama(whole, tmp_path / "blob"), tmp_path / "out.gguf"
    assert main(["quantize", str(source), str(out), "Q8_0"]) == 0
    assert load_model(open_checkpoint(out), mtp=True).mtp


def test_ollamas_model_runs_without_a_layer_of_another_design(whole, tmp_path):
    blob = as_ollama(whole, tmp_path / "blob")
    path = rewrite(blob, tmp_path / "other", rename=lambda name: name.replace("mtp.fc", "mtp.x"))
    assert not has_mtp(open_checkpoint(path))
    assert "does not know, 'mtp.x'" in plan(path).warnings[0]
