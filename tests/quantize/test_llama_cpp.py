"""Our files in llama.cpp's programs, and theirs in ours."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from pintpot.errors import ModelError
from pintpot.formats.quants import to_floats
from pintpot.loader import open_checkpoint, resolve_model
from pintpot.quantize.imatrix import read_imatrix
from tests.oracles import llama_cpp
from tests.oracles.drive import log_probs, random_tokens
from tests.oracles.required import missing
from tests.support.paths import ROOT
from tools import standin


def run(name, *words):
    line = [llama_cpp.program(name), *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def miss_in_llama_cpp(path, reference):
    """The median error of the best tokens' log-probabilities."""
    tokens = random_tokens(24)
    ours = log_probs(open_checkpoint(reference), "reference", tokens, [24])
    theirs = llama_cpp.log_probs(path, tokens, ours.shape[1], 5, *llama_cpp.EXACT)
    return np.median(np.take_along_axis(abs(ours - theirs), np.argsort(-theirs)[:, :5], 1))


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_5", "llama", "smollm3", "granitemoe"])
def test_llama_cpp_reads_a_converted_folder_as_the_same_model(
    quantize, folder, tmp_path, model_type
):
    quantize(folder(model_type), tmp_path / "a.gguf", "F32")
    assert miss_in_llama_cpp(tmp_path / "a.gguf", folder(model_type)) < 0.003


@pytest.mark.parametrize("recipe", ["Q4_K_M", "APEX-Quality", "APEX-Compact"])
def test_llama_cpp_runs_a_recipe_and_decodes_the_same_weights(quantize, folder, tmp_path, recipe):
    path = tmp_path / "a.gguf"
    quantize(folder(), path, recipe)
    assert np.isfinite(llama_cpp.log_probs(path, random_tokens(2), 1024, 5)).all()
    decoded = open_checkpoint(llama_cpp.float32_twin(path, tmp_path / "twin.gguf")).tensors
    for name, tensor in open_checkpoint(path).tensors.items():
        np.testing.assert_allclose(
            to_floats(decoded[name]).ravel(), to_floats(tensor).ravel(), 0, 1e-6
        )


def test_importance_matrices_agree_and_pass_both_ways(quantize, folder, text, tmp_path):
    model, ours, theirs, dat = (tmp_path / name for name in ("m", "a.gguf", "b.gguf", "b.dat"))
    quantize(folder(), model, "F32")
    quantize(folder(), "--calibrate", text, "--chunks", 2, "--save-imatrix", ours)
    flags = ["-m", model, "-f", text, "--chunks", 2, "-t", 1, "--no-ppl", "--process-output"]
    run("llama-imatrix", *flags, "-o", theirs)
    run("llama-imatrix", "--in-file", theirs, "-m", model, "-o", dat, "--output-format", "dat")
    found, expected, older = map(read_imatrix, (ours, theirs, dat))
    shapes = {name: tensor.shape for name, tensor in open_checkpoint(model).tensors.items()}
    names = [name for name in expected.matrices if "gate_inp" not in name]
    assert len(names) == 4 * 6 + 2 * 5 + 2 * 4 + 1
    for name in names:
        # A near-tie in a router moves a token to another expert.
        np.testing.assert_allclose(found.find(name).counts, expected.find(name).counts, atol=3)
        costs = expected.costs(name, shapes[name])
        for other in (found, older):
            assert np.quantile(abs(other.costs(name, shapes[name]) / costs - 1), 0.9) < 0.03, name
    run("llama-quantize", "--imatrix", ours, model, tmp_path / "q.gguf", "Q4_K_M", 1)


def weighted_errors(source, path):
    exact = open_checkpoint(source).tensors
    for name, tensor in open_checkpoint(path).tensors.items():
        if tensor.type != "F32":
            weights = to_floats(exact[name], slice(256))
            squares, sizes = np.square(to_floats(tensor, slice(256)) - weights), np.abs(weights)
            yield name, (tensor.type, (squares * (sizes + sizes.mean(-1, keepdims=True))).sum())


def check_tensor_by_tensor(source, ours, theirs):
    found, expected = (dict(weighted_errors(source, path)) for path in (ours, theirs))
    assert {name: each[0] for name, each in found.items()} == {
        name: each[0] for name, each in expected.items()
    }
    for name, (kind, error) in found.items():
        # Both round Q8_0 to the nearest, so there the errors only match.
        assert error <= expected[name][1] * (1.01 if kind == "Q8_0" else 1), name


def test_q4_k_m_has_llama_quantizes_types_and_less_error(quantize, tmp_path, monkeypatch):
    # llama-quantize has a mix of its own for exactly eight experts, which means Mixtral to it.
    shape = replace(standin.TINY, experts=2, heads=2, head_dim=128, key_heads=1, value_heads=2)
    monkeypatch.setitem(standin.SIZES, "small", shape)
    source, ours, theirs = (tmp_path / name for name in ("f16", "ours", "theirs"))
    standin.write(source, "small", "f16")
    quantize(source, ours, "Q4_K_M")
    run("llama-quantize", source, theirs, "Q4_K_M", 1)
    check_tensor_by_tensor(source, ours, theirs)


@pytest.mark.full
@pytest.mark.parametrize("size", ["135M", "1.7B"])
def test_q4_k_m_diverges_at_most_5_percent_more_than_llama_quantizes(quantize, tmp_path, size):
    llama_cpp.program("llama-quantize")
    try:
        trained = resolve_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    except ModelError as error:
        missing(f"needs SmolLM2-{size}: {error}")
    source, ours, theirs, logits = (tmp_path / name for name in ("bf16", "ours", "theirs", "base"))
    quantize(trained, source, "BF16")
    quantize(source, ours, "Q4_K_M")
    run("llama-quantize", source, theirs, "Q4_K_M")
    check_tensor_by_tensor(source, ours, theirs)

    text = ROOT / "LICENSE"  # prose that never changes
    flags = ["-f", text, "-c", 512, "-b", 512, "-t", 1, "--kl-divergence-base", logits]
    run("llama-perplexity", "-m", source, *flags)
    reports = [run("llama-perplexity", "-m", m, *flags, "--kl-divergence") for m in (ours, theirs)]
    # Its last lines are lost if it exits first, so take the running means that both reached.
    means = [re.findall(r"(?m)^ +\d+ +(?:\S+ ± +\S+ +){2}(\S+) ±", each) for each in reports]
    found, expected = map(float, list(zip(*means, strict=False))[-1])
    print(f"mean KL divergence: {found}; llama-quantize's {expected}")
    assert found <= 1.05 * expected
