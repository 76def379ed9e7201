import os
import subprocess
import sys
import zipfile

import pytest

from tools import bare

SERVER_LIBRARIES = ("fastapi", "starlette", "pydantic", "uvicorn", "platformdirs", "llguidance")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A source tree whose compiler copies its one source file, and notes that it did."""
    (tmp_path / "src" / "pintpot").mkdir(parents=True)
    (tmp_path / "native").mkdir()
    source, compiled = tmp_path / "native" / "module.cpp", []
    source.write_text("first")

    def compile_native(*_):
        compiled.append(source.read_text())
        (tmp_path / "built").write_text(source.read_text())
        return tmp_path / "built"

    monkeypatch.setattr(bare, "compile_native", compile_native)
    return source, tmp_path / "src" / "pintpot" / bare.MODULE, compiled


def test_the_module_follows_its_sources_contents_and_not_their_times(tree, tmp_path):
    source, module, compiled = tree
    bare.provide_native(tmp_path)
    os.utime(source, (2**32, 2**32))
    module.unlink()
    bare.provide_native(tmp_path)
    assert module.read_text() == "first"
    source.write_text("second")
    os.utime(source, (0, 0))
    bare.provide_native(tmp_path)
    assert (module.read_text(), compiled) == ("second", ["first", "second"])


@pytest.mark.parametrize(("written", "expected"), [(2**32, "by hand"), (0, "first")])
def test_a_module_built_by_hand_is_used_if_it_is_newer(tree, tmp_path, written, expected):
    _, module, _ = tree
    module.write_text("by hand")
    os.utime(module, (written, written))
    bare.provide_native(tmp_path)
    assert module.read_text() == expected


def test_only_missing_wheels_are_unpacked(tmp_path):
    for name in ("numpy", "not_installed"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    bare.unpack_missing(tmp_path, tmp_path / "site")
    assert os.listdir(tmp_path / "site") == ["not_installed.py"]


def test_the_benchmark_imports_none_of_the_servers_libraries():
    code = f"import sys; sys.modules.update(dict.fromkeys({SERVER_LIBRARIES}))\n"
    code += "import benchmarks.gpu.__main__, benchmarks.gpu.ours"
    result = subprocess.run([sys.executable, "-c", code], cwd=bare.ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
