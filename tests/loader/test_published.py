"""Repositories as they are published, and the hub as it answers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from pintpot.errors import ModelError
from pintpot.hub.files import choose_files, list_quants
from pintpot.loader import load_model, open_checkpoint, remote_headers, resolve_model
from pintpot.loader.resolve import read_headers
from pintpot.options import Options
from pintpot.plan.planner import plan_for
from pintpot.plan.recommend import recommend
from pintpot.runtime.loading import load_backend
from tests.support.model_files.gguf_edit import rewrite
from tests.support.model_files.hf_folder import LLAMA, TOKENIZER, llama_tensors, write_folder
from tests.support.model_files.layouts import mtp_alone, without_mtp

GGML_ORG = [
    f"{kind}Qwen3.6-35B-A3B-{quant}.gguf"
    for kind in ("", "mmproj-", "mtp-", "dflash-", "dspark-", "eagle3-", "MTP/mtp-")
    for quant in ("BF16", "Q4_K_M", "Q8_0")
]


def test_drafts_are_not_models(tmp_path):
    assert choose_files("a/b", GGML_ORG, "Q8_0") == ["Qwen3.6-35B-A3B-Q8_0.gguf"]
    assert list(list_quants(GGML_ORG)) == ["BF16", "Q4_K_M", "Q8_0"]
    assert choose_files("a/b", ["M-MTP-Q8_0.gguf"], "Q8_0") == ["M-MTP-Q8_0.gguf"]
    with pytest.raises(ModelError, match="only drafts"):
        choose_files("a/b", ["dflash-M-Q8_0.gguf"], None)
    for name in ("M-Q8_0.gguf", "dflash-M.gguf", "dspark-M.gguf", "eagle3-M.gguf", "imatrix.gguf"):
        (tmp_path / name).touch()
    assert resolve_model(str(tmp_path)).name == "M-Q8_0.gguf"


@pytest.mark.parametrize("architecture", ["dflash", "eagle3"])
def test_a_draft_that_is_given_as_the_model_is_named(standin, tmp_path, architecture):
    path = rewrite(standin(), tmp_path / "m.gguf", {"general.architecture": architecture})
    with pytest.raises(ModelError, match="is a draft model for speculation"):
        open_checkpoint(path)


@pytest.fixture
def apart(hub, standin, tmp_path):
    whole = standin("tiny", "q8_0", mtp=True)
    layer = mtp_alone(whole, tmp_path / "layer").read_bytes()
    hub.repos["a/b"] = {f"mtp-M-{quant}.gguf": layer for quant in ("BF16", "Q4_0", "Q8_0")}
    hub.repos["a/b"] |= {"dflash-M-Q8_0.gguf": b"x"}
    hub.repos["a/b"] |= {"M-Q8_0.gguf": without_mtp(whole, tmp_path / "model").read_bytes()}
    return hub


def load(**fields):
    loaded = load_backend(Options.of("a/b:Q8_0", device="cpu", ctx_size=256, **fields))
    loaded.backend.close()
    return loaded


def test_the_repositorys_mtp_layer_is_downloaded_once(apart):
    loaded = load()
    assert loaded.model.mtp
    assert [file.path.name for file in loaded.checkpoint.files] == [
        "M-Q8_0.gguf",
        "mtp-M-Q8_0.gguf",
    ]
    assert {name for name, _ in apart.downloads} == {"M-Q8_0.gguf", "mtp-M-Q8_0.gguf"}
    apart.down = True
    assert load().model.mtp
    assert len(load(spec_type="none").checkpoint.files) == 2  # so saved prompts stay its own


def test_the_layer_is_not_downloaded_for_nothing(apart):
    assert not load(spec_type="ngram").model.mtp
    assert apart.downloads == [("M-Q8_0.gguf", 0)]


def test_the_model_starts_if_the_layer_cannot_be_had(apart):
    resolve_model("a/b:Q8_0")
    apart.down = True
    assert "The MTP layer is not used. Cannot read" in load().plan.warnings[0]


def test_a_plan_counts_the_layer_with_no_download(apart, tmp_path):
    apart.repos["a/b"]["M-Q4_0.gguf"] = apart.repos["a/b"]["M-Q8_0.gguf"]
    assert plan_for(Options.of("a/b:Q8_0", device="cpu", ctx_size=256)).weights.mtp
    assert recommend(Options.of("a/b", device="cpu", ctx_size=256), "a/b").plan.fit.has_mtp
    assert not (tmp_path / "cache").exists()


def is_downloaded(tmp_path, pattern):
    return any((tmp_path / "cache").rglob(f"{pattern}*"))


@pytest.mark.parametrize("key", ["quantization", "quantization_config"])
def test_a_quantised_mlx_repository_is_refused_by_its_config(hub, key):
    config = LLAMA | {key: {"group_size": 64, "bits": 4, "mode": "affine"}}
    hub.repos["a/b"] = {"model.safetensors": b"weights", "config.json": json.dumps(config).encode()}
    for read in (resolve_model, read_headers):
        with pytest.raises(ModelError, match=r"holds MLX weights.*Use a GGUF"):
            read("a/b")
    assert {name for name, _ in hub.downloads} == {"config.json"}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mlp.switch_mlp.up_proj.weight", (2, 8, 8)), ("linear_attn.conv1d.weight", (8, 4, 1))],
)
def test_any_other_mlx_repository_is_refused_by_its_headers(
    hub, tmp_path, monkeypatch, name, shape
):
    monkeypatch.setattr(remote_headers, "CHECKED_FROM_BYTES", 0)
    tensors = llama_tensors() | {f"language_model.model.layers.0.{name}": np.ones(shape, "f4")}
    folder = write_folder(tmp_path / "model", tensors=tensors, tokenizer=TOKENIZER)
    hub.repos["a/b"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ModelError, match=r"^a/b holds MLX weights"):
        resolve_model("a/b")
    assert not is_downloaded(tmp_path, "*.safetensors")


def test_a_large_gguf_is_downloaded_only_if_it_can_run(hub, standin, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_headers, "CHECKED_FROM_BYTES", 0)
    other = rewrite(standin(), tmp_path / "other", {"general.architecture": "gemma3"})
    hub.repos["a/b"] = {"M-Q4_0.gguf": other.read_bytes(), "M-Q8_0.gguf": standin().read_bytes()}
    with pytest.raises(ModelError, match="'gemma3'"):
        resolve_model("a/b:Q4_0")
    assert not is_downloaded(tmp_path, "*.gguf")
    assert load_model(open_checkpoint(resolve_model("a/b:Q8_0"))).vocab_size == 1024
    monkeypatch.setattr(
        remote_headers, "sys", SimpleNamespace(platform="win32")
    )  # it cannot look first
    assert resolve_model("a/b:Q4_0").exists()


@pytest.fixture
def small(hub):
    hub.repos["a/b"] = {"M-Q8_0.gguf": b"weights"}
    return hub


def use_token(monkeypatch, token):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", token)


def test_401_without_a_token_and_with_a_bad_one(small, monkeypatch):
    small.token, small.private = "hf_good", True
    with pytest.raises(ModelError, match=r"401.*does not exist, or is private.*set HF_TOKEN"):
        resolve_model("a/b")
    use_token(monkeypatch, "hf_expired")
    with pytest.raises(ModelError, match=r"did not accept your token.*401.*expired") as caught:
        resolve_model("a/b")
    assert "hf_expired" not in str(caught.value)
    use_token(monkeypatch, "hf_good")
    assert resolve_model("a/b").read_bytes() == b"weights"


@pytest.mark.parametrize("service", ["/api/models", "", "/cdn"], ids=["listing", "link", "file"])
@pytest.mark.parametrize(
    ("headers", "when"),
    [
        ({"RateLimit": '"api";r=0;t=55'}, "in 55 seconds"),
        ({"Retry-After": "7"}, "in 7 seconds"),
        ({}, "in five minutes"),
    ],
)
def test_429_says_how_long_to_wait(small, service, headers, when):
    small.limited = {service: headers}
    with pytest.raises(ModelError, match=rf"too many requests.*429.*{when}.*HF_TOKEN") as caught:
        resolve_model("a/b")
    assert "connection" not in str(caught.value)


@pytest.mark.parametrize("fault", [{"limited": {"/api/models": {}}}, {"private": True}])
def test_a_refusal_does_not_hide_a_model_that_is_here(small, tmp_path, fault):
    home = tmp_path / "shared/models--a--b"
    for name, data in (("snapshots/1/M-Q8_0.gguf", b"weights"), ("refs/main", b"1")):
        (home / name).parent.mkdir(parents=True)
        (home / name).write_bytes(data)
    vars(small).update(fault)
    assert resolve_model("a/b") == home / "snapshots/1/M-Q8_0.gguf"
