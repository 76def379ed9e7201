"""Planning a model that is still on the hub."""

import json
import mmap

import pytest

from pintpot.cli import main
from pintpot.errors import ModelError, SettingsError
from pintpot.loader import resolve_model
from pintpot.loader.resolve import read_headers
from pintpot.options import Options
from pintpot.plan.planner import plan_for
from pintpot.plan.recommend import recommend
from tests.support.model_files.hf_folder import TOKENIZER, write_folder

GIB = 2**30
# As slices they are 1.2, 1.6, 2.1, 3.4 and 6.4 GiB, with 0.5 GiB of f16 KV.
QUANTS = {
    "UD-IQ3_XXS": "ud_iq3_xxs",
    "UD-IQ4_XS": "ud_iq4_xs",
    "UD-Q4_K_XL": "ud_q4_k_xl",
    "Q8_0": "q8_0",
    "BF16": "bf16",
}


def mapped(path):
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@pytest.fixture
def hub(hub, standin):
    hub.repos["a/b"] = {
        f"M-{name}.gguf": mapped(standin("slice", mix, sparse=True)) for name, mix in QUANTS.items()
    } | {"mmproj-F16.gguf": b"x", "README.md": b"x"}
    return hub


def machine(model, vram=0, ram=64, **fields):
    return Options.of(str(model), vram=(int(vram * GIB),), ram=int(ram * GIB), **fields)


def same_plan(remote, local):
    return plan_for(machine(remote, 24)).fit.memories == plan_for(machine(local, 24)).fit.memories


def test_a_header_gives_the_plan_that_the_file_does(hub, full, tmp_path):
    hub.repos["a/b"]["Full-Q4_0.gguf"] = mapped(full)
    assert same_plan("a/b:Q4_0", full)
    assert hub.bytes_sent <= 12 * 2**20 + len(hub.repos["a/b"]["mmproj-F16.gguf"])
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("fault", [{}, {"ignore_range": True}, {"cut_after": 700_000}])
def test_shards_are_read_each_by_its_header(hub, standin, fault):
    first = standin(shards=3)
    hub.repos["a/c"] = {f"Q4/{path.name}": path.read_bytes() for path in first.parent.iterdir()}
    vars(hub).update(fault)
    assert same_plan("a/c", first)


def test_safetensors_are_read_by_their_headers(hub, tmp_path):
    folder = write_folder(tmp_path / "model", tokenizer=TOKENIZER)
    hub.repos["a/c"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    remote, local = read_headers("a/c"), read_headers(str(folder))
    assert {n: t.shape for n, t in remote.tensors.items()} == {
        n: t.shape for n, t in local.tensors.items()
    }
    assert remote.vocabulary.tokens == local.vocabulary.tokens
    assert not remote.tensors["token_embd.weight"].data.any()


def test_a_model_that_is_here_is_planned_offline(hub, standin):
    hub.repos["a/c"] = {"M-Q4_0.gguf": standin().read_bytes()}
    resolve_model("a/c")
    hub.down = True
    assert same_plan("a/c:Q4_0", standin())


@pytest.mark.parametrize(
    ("asked", "quant", "route"),
    [
        ({"vram": 24}, "Q8_0", "gpus"),  # BF16 fits too, and is no better
        ({"vram": 24, "ctx_size": 524_288}, "Q8_0", "gpus"),
        ({"vram": 4}, "UD-Q4_K_XL", "gpus"),
        ({"vram": 4, "prefer": "quality"}, "Q8_0", "experts"),
        ({"vram": 2.6}, "UD-IQ4_XS", "gpus"),  # with an 8-bit cache
        ({"vram": 2.3}, "Q8_0", "experts"),  # not a three-bit file, merely to be on the GPU
        ({"vram": 2.6, "prefer": "speed"}, "UD-IQ4_XS", "gpus"),
        ({"ram": 3}, "UD-Q4_K_XL", "cpu"),
        ({"ram": 1}, "UD-IQ3_XXS", "cpu"),
    ],
)
def test_the_advice_suits_the_machine(hub, asked, quant, route):
    advice = recommend(machine("a/b", **asked), "a/b")
    assert (advice.plan.model, advice.plan.fit.route) == (f"a/b:{quant}", route)
    assert [each.name for each in advice.quants] == list(QUANTS)


def test_a_file_that_cannot_be_run_is_passed_over(hub):
    hub.repos["a/b"] = {"M-Q2_K.gguf": hub.repos["a/b"]["M-UD-IQ3_XXS.gguf"], "M-Q3_K.gguf": b"no"}
    advice = recommend(machine("a/b", ram=1), "a/b")
    assert advice.plan.model == "a/b:Q2_K"
    assert advice.quants[0].verdict.startswith("cannot be run: a/b/M-Q3_K.gguf is not a GGUF")


def test_failures_name_their_cause(hub):
    with pytest.raises(SettingsError, match=r"smallest quant, UD-IQ3_XXS, does not fit.* short"):
        recommend(machine("a/b").with_values(ram=1), "a/b")
    hub.fail_from = 1000
    with pytest.raises(ModelError, match="Check the connection"):
        recommend(machine("a/b"), "a/b")
    hub.gated = True
    with pytest.raises(ModelError, match="HF_TOKEN"):
        recommend(machine("a/b"), "a/b")


def test_the_command_says_what_to_download(hub, capsys):
    arguments = ["plan", "-m", "a/b", "--vram", "4GiB", "--ram", "32GiB"]
    assert main(arguments) == 0
    assert "pintpot serve -m a/b:UD-Q4_K_XL" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["download"]["model"] == "a/b:UD-Q4_K_XL"
