"""Where a command's settings come from, and its help."""

import re
import subprocess
import sys

import pytest

from pintpot.cli import main
from pintpot.cli.flags import sampling_from
from pintpot.options import Options
from pintpot.options.command_flags import OWN


def test_a_commands_own_flags_come_before_the_tables(parse):
    parsed = parse("-p 7 -m x -n=3 -t 2 --json", "bench")
    assert (parsed.args.n_prompt, parsed.args.n_gen, parsed.values.threads) == (7, 3, 2)


def test_flags_beat_variables(parse):
    environ = {"LLAMA_ARG_MODEL": "x", "LLAMA_ARG_CTX_SIZE": "99", "LLAMA_ARG_NO_MMAP": "1"}
    assert parse("", **environ).options == Options.of("x", ctx_size=99, mmap=False)
    parsed = parse("-m y -c 0", **environ)
    assert parsed.options == Options.of("y", mmap=False)
    assert "-c 0 overrides LLAMA_ARG_CTX_SIZE=99" in parsed.said
    assert parse("-m x --port 1", LLAMA_ARG_PORT="web").args.port == 1


def test_variables_beat_the_file(parse, tmp_path):
    (tmp_path / "m.gguf").touch()
    (file := tmp_path / "pintpot.toml").write_text(
        'model = "m.gguf"\nctx_size = 1\nthreads = 1\nn-gpu-layers = 1\nmmap = false\n'
        'cpu_moe = true\ntensor_split = [3, 2]\nslot_save_path = "cache"\ntemperature = 0.6\n'
        '[chat_template_kwargs]\npreserve_thinking = true\nname = "1"\n'
    )
    environ = {"LLAMA_ARG_CTX_SIZE": "2", "LLAMA_ARG_THREADS": "2", "PINTPOT_CONFIG": str(file)}
    parsed = parse("-c 3 -ncmoe 3", **environ)
    assert sampling_from(parsed.args) == {"temperature": 0.6}
    assert parsed.options == Options.of(
        str(tmp_path / "m.gguf"),
        ctx_size=3,
        threads=2,
        n_gpu_layers=1,
        mmap=False,
        n_cpu_moe=3,
        tensor_split=(3, 2),
        slot_save_path=str(tmp_path / "cache"),
        chat_template_kwargs={"preserve_thinking": True, "name": "1"},
    )


@pytest.mark.parametrize("name", ["serve", "run"])
def test_help_imports_nothing_slow(name):
    line = [sys.executable, "-X", "importtime", "-m", "pintpot", name, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert result.stdout.index("--ctx-size") < result.stdout.index("--top-k")
    assert "--jinja" not in result.stdout
    assert "numpy" not in result.stderr and "fastapi" not in result.stderr


def test_help_starts_with_the_ten_flags_that_matter_and_explains_each_flag_once(capsys):
    def shown(*command):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        names = re.findall(r"(?m)^  (?:-\w+, )?--([\w-]+)", capsys.readouterr().out)
        return [name for name in names if name not in ("help", "version")]

    first = "model ctx-size host port api-key prefer parallel vram slot-save-path reasoning"
    assert shown() == shown("serve")[:10] == first.split()
    assert sorted(shown("serve")) == sorted(f.long_name[2:] for f in OWN if f.group != "prompt")
    assert all(flag.help for flag in OWN)


def test_help_all_has_other_servers_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["serve", "--help-all"])
    shown = capsys.readouterr().out
    assert "--max-model-len N  (as --ctx-size)" in shown and "--jinja" in shown


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("pintpot ")
