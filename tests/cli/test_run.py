import json
import os
import signal
import subprocess
import sys

import pytest

from pintpot.cli.streams import read_text
from pintpot.core.text import decode_text
from tests.support.command import command, pintpot

DEMO = ("run", "-m", "demo", "-c", 512, "--temp", 0)
QUESTION = "What is the capital of France?"


def test_the_answer_is_alone_on_stdout(demo_model):
    result = pintpot(*DEMO, "-n", 30, stdin=QUESTION)
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris.\n")


def test_reasoning_and_notices_go_to_stderr(standin):
    result = pintpot("run", "-m", standin(), "-c", 256, "-p", "Hi", "-n", 5, "--seed", 1)
    reasoning, notice = result.stderr.strip().rsplit("\n", 1)
    assert (result.returncode, result.stdout) == (0, "")
    assert reasoning and "cut short by -n" in notice


def test_the_limit_that_was_reached_is_the_one_named(standin):
    result = pintpot("run", "-m", standin(), "-c", 32, "-n", 99, "--temp", 0, "-p", "-t means?")
    assert "cut short by the context" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_loses_only_its_byte_order_mark(encoding):
    assert decode_text("é\r\n中".encode(encoding)) == "é\r\n中"


def test_bad_bytes_are_replaced_with_a_warning(capsys, tmp_path):
    (path := tmp_path / "prompt").write_bytes(b"caf\xe9")
    assert read_text(str(path), 99) == "caf\ufffd"
    assert "not valid UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("redirect", "message"), [("<&-", "input is empty"), ("-p Hi >/dev/full", "Cannot write")]
)
def test_an_unusable_stream_gets_one_line(standin, redirect, message):
    if "/dev/full" in redirect and not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    line = command("run", "-m", standin("tiny-llama"), "-c", 64, "--temp", 0)
    result = subprocess.run(
        ["sh", "-c", f'"$@" {redirect}', "sh", *line], capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_a_chat_remembers(demo_model):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"My name is Ada. Say hello.\nWhat is my name?\n\x04")
    result = subprocess.run(
        command(*DEMO, "-n", 16), stdin=terminal, capture_output=True, text=True, timeout=300
    )
    os.close(keyboard)
    os.close(terminal)
    assert result.returncode == 0
    assert "Ada" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(("how", "status"), [("hang up", 141), ("interrupt", 130)])
def test_being_cut_off_is_quiet(demo_model, how, status):
    line = command(*DEMO, "-t", 1, "-p", "Write a long story.")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if how == "hang up":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
        assert process.wait(20) == status
        assert b"Error" not in (said := process.stderr.read()) and b"Traceback" not in said


@pytest.mark.parametrize(
    ("flags", "piped", "expected"),
    [
        (["-p", "Sum up"], "notes\n", ["notes\n\nSum up"]),
        (["-p", " Hi "], "", [" Hi "]),
        (["-f", "a.txt"], "", ["file é\r\n"]),
        (["-f", "a.txt", "-p", "Why?"], "notes", ["file é\n\nnotes\n\nWhy?"]),
        (["-f", "-", "-sys", "Be brief."], "notes", ["Be brief.", "notes"]),
        (["-sysf", "a.txt", "-p", "Hi"], "", ["file é\r\n", "Hi"]),
    ],
)
def test_every_input_reaches_the_model(tmp_path, flags, piped, expected):
    (tmp_path / "a.txt").write_bytes("file é\r\n".encode("utf-8-sig"))
    show = """
import contextlib, json, sys
from pintpot import cli
from pintpot.cli import run
run._running = lambda *_, **__: contextlib.nullcontext()
run._answer = lambda _, messages, __: print(json.dumps(["".join(m["content"]) for m in messages]))
sys.exit(cli.main(sys.argv[1:]))
"""
    line = [sys.executable, "-c", show, "run", "-m", "x", *flags]
    assert json.loads(subprocess.check_output(line, input=piped.encode(), cwd=tmp_path)) == expected


def test_a_prompt_needs_no_readable_input(standin):
    """As under nohup."""
    with open(os.devnull, "wb") as unreadable:
        line = command("run", "-m", standin("tiny-llama"), "-c", 64, "-n", 1, "-p", "Hi")
        assert subprocess.run(line, stdin=unreadable, capture_output=True).returncode == 0
