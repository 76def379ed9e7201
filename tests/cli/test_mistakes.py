"""Each common mistake gets one line that names it, and no traceback."""

import socket
import struct
from dataclasses import replace

import gguf
import pytest

from pintpot.cli import main
from pintpot.formats import files
from pintpot.plan import planner
from tests.support.command import pintpot


@pytest.fixture
def refusal(capfd):
    def run(*args):
        prompt = [] if "-p" in args else ["-p", "Hi"]
        status = main(["run", "-c", "256", "-t", "1", *prompt, *map(str, args)])
        out, err = capfd.readouterr()
        assert (status, out, len(err.splitlines())) == (1, "", 1), err
        return err

    return run


def of_architecture(path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_truncated_download(refusal, standin, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(standin().read_bytes()[:-5000])
    assert "download" in refusal("-m", path).split(path.name)[-1].lower()


def test_lfs_pointer(refusal, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 17\n"
    (path := tmp_path / "m.gguf").write_text(pointer)
    assert "Git LFS" in refusal("-m", path)


def test_vision_encoder_as_the_model(refusal, tmp_path):
    assert "mmproj" in refusal("-m", of_architecture(tmp_path / "m.gguf", "clip"))


def test_unknown_architecture(refusal, tmp_path):
    assert "'mamba'" in refusal("-m", of_architecture(tmp_path / "m.gguf", "mamba"))


def test_a_type_that_only_a_fork_reads(refusal, standin, tmp_path):
    data = bytearray(standin().read_bytes())
    name = b"token_embd.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 2 * 8, 139)  # IQ4_K
    (path := tmp_path / "m.gguf").write_bytes(data)
    assert "ik_llama.cpp" in refusal("-m", path)


def test_too_little_memory(refusal, standin, monkeypatch):
    small = replace(planner.probe(), available_ram=1000)
    monkeypatch.setattr(planner, "probe", lambda: small)
    assert "Not enough memory" in refusal("-m", standin())


def test_without_mmap_memory_is_counted_before_the_weights_take_it(standin, monkeypatch):
    events, probe, read_all = [], planner.probe, files._read_all
    monkeypatch.setattr(planner, "probe", lambda: events.append("count") or probe())
    monkeypatch.setattr(files, "_read_all", lambda *args: events.append("read") or read_all(*args))
    flags = "--no-mmap", "--no-repack", "-c", "64", "-p", "Hi", "-n", "1"
    assert main(["run", "-m", str(standin()), *flags]) == 0
    assert events == ["count", "read"]


def test_prompt_past_the_context(refusal, standin):
    assert "maximum context length is 256" in refusal("-m", standin(), "-p", "1" * 300)


def test_settings_are_checked_before_the_model_is_sought(refusal):
    assert "-ctk" in refusal("-m", "missing.gguf", "-ctk", "q3")
    assert "top_p" in refusal("-m", "missing.gguf", "--top-p", 7)
    assert "-m demo" in refusal()


def test_so_is_the_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = pintpot("serve", "-m", "missing.gguf", "--port", port)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert f"Port {port} on 127.0.0.1 is already in use" in result.stderr


@pytest.mark.parametrize(("flag", "value"), [("-b", 0), ("-n", -5), ("-fa", "model.gguf")])
def test_a_value_out_of_range_names_the_flag_that_was_typed(refusal, flag, value):
    assert refusal("-m", "missing.gguf", flag, value).startswith(f"pintpot: {flag} takes ")


@pytest.mark.parametrize("flag", ["-mlx", "-fx", "-nk", "-px", "--ctx"])
def test_an_unknown_flag_is_not_read_as_a_known_one(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "-m", "missing.gguf", flag, "1"])
    assert f"unknown: {flag}." in capsys.readouterr().err


def test_unknown_flag():
    result = pintpot("serve", "-m", "x", "--nonsense")
    assert result.returncode == 2
    assert result.stderr == "pintpot: unknown: --nonsense. See `pintpot serve --help`.\n"
