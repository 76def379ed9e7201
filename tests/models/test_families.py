"""What each family's row says of its files."""

import json

import pytest

from pintpot.cli import main
from pintpot.errors import ModelError
from pintpot.loader import open_checkpoint
from tests.quantize.folders import write_model


@pytest.fixture
def folder(standin, tmp_path):
    vocabulary = open_checkpoint(standin()).vocabulary
    return lambda family: write_model(tmp_path / family, family, vocabulary)


@pytest.mark.parametrize(
    ("family", "stated", "used"),
    [("granitemoe", "refact", "gpt-2"), ("smollm3", "smaug-bpe", "llama-bpe"), ("llama", "x", "x")],
)
def test_llama_cpps_name_for_a_tokenizer_gives_the_makers_own(
    folder, tmp_path, monkeypatch, family, stated, used
):
    monkeypatch.setattr("pintpot.formats.hf.tokenizer._pre_tokenizer", lambda _: stated)
    assert main(["quantize", str(folder(family)), str(tmp_path / "a.gguf"), "Q8_0"]) == 0
    assert open_checkpoint(tmp_path / "a.gguf").vocabulary.pre_tokenizer == used


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"no_rope_layers": [1, 0, 1, 0]}, "rope in other layers"),
        ({"no_rope_layer_interval": 2}, "rope in other layers"),
        ({"use_sliding_window": True}, "sliding window"),
        ({"hidden_act": "gelu"}, "activation gelu"),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused(folder, change, named):
    path = folder("smollm3") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=named):
        open_checkpoint(path.parent)


@pytest.mark.parametrize("family", ["granitemoe", "smollm3"])
def test_each_is_planned_for_a_gpu(folder, family, capsys):
    assert main(["plan", "-m", str(folder(family)), "--vram", "8GiB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["predicted_speed"]
