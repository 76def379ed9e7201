import functools
from pathlib import Path
from types import SimpleNamespace

import pytest

from pintpot.cli import main
from pintpot.loader import open_checkpoint
from tests.quantize.folders import write_model


@pytest.fixture
def quantize(capsys):
    """`quantize(*words)`: the command's status, and what it printed."""

    def run(*words, status=0):
        try:
            found = main(["quantize", *map(str, words)])
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture(scope="session")
def folder(standin, tmp_path_factory):
    """`folder(model_type)`: safetensors with random weights. Shared: copy to change it."""

    @functools.cache
    def make(model_type="qwen3_5_moe"):
        vocabulary = open_checkpoint(standin()).vocabulary
        return write_model(tmp_path_factory.mktemp(model_type), model_type, vocabulary)

    return make


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Enough for two chunks."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes((Path(__file__).parents[1] / "oracles" / "page.txt").read_bytes() * 3)
    return path
