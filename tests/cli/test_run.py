import os
import signal
import subprocess

import pytest

from tests.support.command import command, pintpot

DEMO = ("run", "-m", "demo", "-c", 512, "--temp", 0)
QUESTION = "What is the capital of France?"


def test_the_answer_is_alone_on_stdout(demo_model):
    result = pintpot(*DEMO, "-n", 30, stdin=QUESTION)
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris.\n")


def test_reasoning_and_notices_go_to_stderr(standin, shared_dir):
    result = pintpot("run", "-m", standin(), "-c", 256, "-p", "Hi", "-n", 5, "--seed", 1)
    reasoning, notice = result.stderr.strip().rsplit("\n", 1)
    assert (result.returncode, result.stdout) == (0, "")
    assert reasoning and "cut short by -n" in notice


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
