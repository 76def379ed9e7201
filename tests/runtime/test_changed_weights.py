"""A model's file that is written to while it is in use gives no answer, and spoils no cache."""

import os
import shutil
import subprocess
import sys

import httpx
import pytest

from pintpot import LLM, cli
from pintpot.cli import quantize
from pintpot.errors import PintpotError
from tests.support.command import served
from tools.vision_standin import write_mmproj

PROMPT = list(range(5, 75))
SMALL = {"device": "cpu", "ctx_size": 256, "threads": 1}


@pytest.fixture
def model(standin, tmp_path):
    return shutil.copy(standin("tiny", "q8_0"), tmp_path / "model.gguf")


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(os.path.getsize(path) // 2)
        file.write(bytes(100_000))


def cut_short(path):
    os.truncate(path, 4096)


def answer(llm, prompt=PROMPT):
    return llm.generate(prompt, max_tokens=4, temperature=0)


@pytest.mark.parametrize(("change", "said"), [(overwrite, "overwritten"), (cut_short, "cut short")])
def test_no_answer_follows_and_what_came_before_is_saved(model, standin, tmp_path, change, said):
    flags = SMALL | {"slot_save_path": str(tmp_path / "cache")}
    other = PROMPT[::-1]
    with LLM(model, **flags) as llm:
        expected = answer(llm).content
        change(model)
        for _ in range(2):
            with pytest.raises(PintpotError, match=f"model.gguf was {said}"):
                answer(llm, other)
    shutil.copy(standin("tiny", "q8_0"), model)
    with LLM(model, **flags) as llm:
        assert (answer(llm, other).cached_tokens, answer(llm).cached_tokens) == (0, 69)
        assert answer(llm).content == expected


def test_the_vision_encoder_is_watched_too(model):
    write_mmproj(encoder := model.with_name("mmproj-F16.gguf"))
    with LLM(model, **SMALL | {"ctx_size": 4096}) as llm:
        cut_short(encoder)
        with pytest.raises(PintpotError, match=r"mmproj-F16\.gguf was cut short"):
            answer(llm)


def test_what_leaves_the_weights_as_they_are_changes_nothing(model, tmp_path):
    with LLM(model, slot_save_path=str(tmp_path / "cache"), **SMALL) as llm:
        expected = answer(llm).content
        os.utime(model)
        assert answer(llm).content == expected
        (new := tmp_path / "new").write_bytes(b"another")
        new.replace(model)
        assert answer(llm).content == expected


def test_a_copy_in_memory_outlives_its_file(model):
    with LLM(model, mmap=False, **SMALL) as llm:
        expected = answer(llm).content
        cut_short(model)
        assert answer(llm).content == expected


def test_a_server_says_so_and_exits_to_be_started_again(model):
    with served("-m", model, "-c", 256, "-t", 1) as (url, process):
        cut_short(model)
        reply = httpx.post(f"{url}/completion", json={"prompt": PROMPT}, trust_env=False)
        assert reply.status_code == 500 and "was cut short" in reply.text
        assert process.wait(30) == 1
        log = process.stderr.read()
    assert "model.gguf was cut short" in log and "Traceback" not in log


def test_quantize_keeps_no_file_of_mixed_weights(model, tmp_path, monkeypatch, capsys):
    convert = quantize.convert
    monkeypatch.setattr(quantize, "convert", lambda *given: (cut_short(model), convert(*given)))
    assert cli.main(["quantize", str(model), str(tmp_path / "out.gguf"), "Q4_K_M"]) == 1
    assert "was cut short" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [model]


def test_a_bus_error_elsewhere_in_the_program_is_not_hidden(model, tmp_path):
    program = f"""
import mmap, pintpot
llm = pintpot.LLM({str(model)!r}, **{SMALL})
with open({str(tmp_path / "other")!r}, "w+b") as file:
    file.truncate(9999)
    mapped = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapped[9000]
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == -7
