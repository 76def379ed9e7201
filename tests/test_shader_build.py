"""An install with no working shader compiler has everything but Vulkan."""

import os

import pytest

from tools.building import shaders


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds a shader from before the sources changed."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("GLSLC", raising=False)
    (old := tmp_path / "matvec.spv").touch()
    os.utime(old, (0, 0))
    return tmp_path


def failing_compiler(folder):
    """It fails after the first shader."""
    script = '#!/bin/sh\ncase $2 in *add_choices*) : >"$4";; *) echo too old >&2; exit 1;; esac\n'
    (path := folder / "glslc").write_text(script)
    path.chmod(0o755)
    return path


def test_outdated_shaders_are_not_installed(folder, capsys):
    shaders.main(folder)
    assert not list(folder.glob("*.spv"))
    assert "Vulkan is off: install glslc" in capsys.readouterr().out


def test_a_compiler_that_fails_leaves_no_shader(folder, capsys):
    failing_compiler(folder)
    shaders.main(folder)
    assert not list(folder.glob("*.spv"))
    assert "too old\nVulkan is off" in capsys.readouterr().out


def test_a_compiler_that_was_asked_for_fails_the_build(folder, monkeypatch):
    monkeypatch.setenv("GLSLC", str(failing_compiler(folder)))
    with pytest.raises(SystemExit, match="too old"):
        shaders.main(folder)
