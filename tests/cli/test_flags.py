import argparse
import subprocess
import sys
from pathlib import Path

import pytest

from pintpot.cli import main
from pintpot.cli.flags import FLAGS, add_flags, fill_in, sampling_from, settings_from
from pintpot.errors import SettingsError
from pintpot.settings import Settings

GROUPS = ("model", "server", "sampling", "prompt")


def parse(line, **environ):
    parser = argparse.ArgumentParser()
    add_flags(parser, GROUPS)
    args = parser.parse_args(line.split())
    fill_in(args, GROUPS, environ)
    return args


def test_a_llama_server_command():
    args = parse(
        "-hf a/b:Q4 -a q -c 4096 -t 3 -np 2 -ub 512 -b 256 -ctk q8_0 -ctv q8_0 -fa on "
        "--cache-ram 9 --no-mmap --device none --temp 0.6 --top-k 20 --repeat-last-n -1"
    )
    assert settings_from(args) == Settings(
        "a/b:Q4", "q", "cpu", 4096, 3, 2, 512, "q8_0", "q8_0", 9, False, batch_size=256
    )
    assert sampling_from(args) == {"temperature": 0.6, "top_k": 20, "repeat_last_n": -1}


def test_values_that_leave_the_choice_to_us():
    assert settings_from(parse("-fa -m x -c 0 -t -1 -np -1 --cache-ram -1")) == Settings("x")


def test_flags_beat_variables():
    environ = {"LLAMA_ARG_MODEL": "x", "LLAMA_ARG_CTX_SIZE": "99", "LLAMA_ARG_NO_MMAP": "1"}
    assert settings_from(parse("", **environ)) == Settings("x", ctx_size=99, mmap=False)
    assert settings_from(parse("-m y -c 0", **environ)) == Settings("y", mmap=False)


def test_a_bad_value_names_where_it_came_from():
    with pytest.raises(SettingsError, match="--temp takes a number, not 'hot'"):
        parse("--temp hot")
    with pytest.raises(SettingsError, match="LLAMA_ARG_PORT takes a whole number"):
        parse("", LLAMA_ARG_PORT="web")


def test_the_manual_lists_every_flag_and_variable():
    manual = (Path(__file__).parents[2] / "docs" / "flags.md").read_text()
    names = [name for flag in FLAGS for name in flag.names.split()]
    names += [f"LLAMA_ARG_{flag.variable}" for flag in FLAGS if flag.variable]
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", ["serve", "run"])
def test_help_imports_nothing_slow(name):
    line = [sys.executable, "-X", "importtime", "-m", "pintpot", name, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--ctx-size" in result.stdout
    assert "numpy" not in result.stderr and "fastapi" not in result.stderr


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("pintpot ")
