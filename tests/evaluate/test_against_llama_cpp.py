"""llama-perplexity's figures, from the same file and text."""

import json
import re
import subprocess

import pytest

from tests.oracles.llama_cpp import program
from tests.support.model_files.gguf_edit import rewrite


def llama_perplexity(model, *words):
    """Its last lines are lost if it exits first, so tests read its figures from along the way."""
    line = [program("llama-perplexity"), "-m", model, "-t", 1, "-ngl", 0, "--no-warmup", *words]
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def model(standin):
    """In floats, so that the method is compared and not two engines' rounding."""
    return standin("tiny-llama", "f32")


def check_perplexity(model, text_file, results, *more):
    words = "-f", text_file, "-c", 64
    said = llama_perplexity(model, *words, "-b", 64, "--chunks", 6, *more)
    (ours,) = results(model, *words, "--chunks", 3)
    assert ours["tokens"] == 3 * 31
    theirs = float(re.search(r"\[3\]([\d.]+)", said)[1])
    assert ours["perplexity"]["value"] == pytest.approx(theirs, 0.005)


def test_perplexity_and_divergence_from_its_saved_logits(model, text_file, results, tmp_path):
    base = "--kl-divergence-base", tmp_path / "base.kld"
    check_perplexity(model, text_file, results, *base)
    other = tmp_path / "q4_0.gguf"
    line = [program("llama-quantize"), "--allow-requantize", model, other, "Q4_0", "1"]
    subprocess.run(line, capture_output=True, check=True)
    said = llama_perplexity(other, "-c", 64, "-b", 64, *base, "--kl-divergence")
    row = re.search(r"(?m)^ +3 (.*)", said)[1]
    perplexity, _, mean, _, top1 = (
        tuple(map(float, pair)) for pair in re.findall(r"(\S+) ± +(\S+)", row)
    )
    (ours,) = results(other, *base, "--kl-divergence", "--chunks", 3)
    # Activations may be rounded to 8 bits, which adds a little to each figure.
    assert tuple(ours["perplexity"].values()) == pytest.approx(perplexity, 0.02)
    assert tuple(ours["kl_divergence"]["mean"].values()) == pytest.approx(mean, 0.03)
    assert 100 * ours["kl_divergence"]["top1"]["value"] == pytest.approx(top1[0], abs=top1[1])


def test_a_model_that_wants_a_bos_agrees_with_its_own_logits(model, text_file, results, tmp_path):
    model = rewrite(model, tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": True})
    check_perplexity(model, text_file, results, "--kl-divergence-base", tmp_path / "base")
    words = model, "--reference", tmp_path / "base", "--chunks", 3
    assert results(*words) == results(*words, "-f", text_file)


@pytest.mark.full
def test_perplexity_of_a_trained_model(demo_model, prose, results, tmp_path):
    (tmp_path / "text").write_text(prose(500))
    check_perplexity(demo_model, tmp_path / "text", results)


def test_hellaswag_draws_the_same_tasks_and_scores_them_alike(model, prose, results, tmp_path):
    tasks = [(prose(4), n % 4, [prose(1 + (n + i) % 3) for i in range(4)]) for n in range(40)]
    text, jsonl = tmp_path / "tasks.txt", tmp_path / "tasks.jsonl"
    text.write_text("".join(f"Mills: {s}\n{n}\n" + "\n".join(ends) + "\n" for s, n, ends in tasks))
    rows = (
        {"activity_label": "Mills", "ctx": f"{start}[step]", "label": n, "endings": endings}
        for start, n, endings in tasks
    )
    jsonl.write_bytes("\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))

    said = llama_perplexity(model, "--hellaswag", "-f", text, "--hellaswag-tasks", 38, "-c", 64)
    running = {int(n): float(score) for n, score in re.findall(r"(?m)^(\d+)\t([\d.]+)", said)}
    for count in (3, 7, 12, 24):
        (ours,) = results(model, "--hellaswag", "-f", text, "--hellaswag-tasks", count)
        assert 100 * ours["hellaswag"]["value"] == pytest.approx(running[count])
    assert results(model, "--hellaswag", jsonl, "--hellaswag-tasks", 24) == [ours]
