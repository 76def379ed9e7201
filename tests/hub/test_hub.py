import hashlib
import json
import random
import shutil
from contextlib import redirect_stderr
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from pintpot.core import cache_dir
from pintpot.errors import ModelError
from pintpot.formats import dequantize
from pintpot.formats.mmproj import open_mmproj
from pintpot.hub import download
from pintpot.hub.companions import Companion
from pintpot.hub.files import choose_files
from pintpot.hub.repository import fetch_model, find_or_list
from pintpot.loader import open_checkpoint, resolve_model
from pintpot.loader.demo import DEMO_REPO
from pintpot.loader.remote_headers import companion_header
from tests.support.model_files.hf_folder import LLAMA, TOKENIZER, llama_tensors, write_folder
from tools.vision_standin import write_mmproj

NAMES = [
    "README.md",
    "config.json",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "mmproj-BF16.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-UD-IQ4_XS.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-MXFP4_MOE.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
]
WEIGHTS = random.Random(0).randbytes(100_000)


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("Q4_K_M", ["M-Q4_K_M.gguf"]),
        (None, ["M-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["M-UD-Q4_K_M.gguf"]),
        ("iq4_xs", ["M-UD-IQ4_XS.gguf"]),
        ("MXFP4_MOE", ["M-MXFP4_MOE.gguf"]),
        ("M-UD-Q4_K_XL.gguf", ["M-UD-Q4_K_XL.gguf"]),
        ("bf16", ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]),
    ],
)
def test_a_quant_picks_its_files(quant, expected):
    assert choose_files("a/b", NAMES, quant) == expected


@pytest.mark.parametrize("quant", ["F16", "Q4_K", "Q9"])
def test_no_match_lists_the_quants(quant):
    listed = "BF16, MXFP4_MOE, Q4_K_M, UD-IQ4_XS, UD-Q4_K_M, UD-Q4_K_XL"
    with pytest.raises(ModelError, match=rf"has no {quant}\..*from: {listed}\.$"):
        choose_files("a/b", NAMES, quant)


def test_names_that_are_not_ggml_types():
    names = ["M-APEX-Quality.gguf", "M-APEX-I-Quality.gguf", "M-APEX-I-Compact.gguf"]
    assert choose_files("a/b", names, "quality") == names[:1]
    assert choose_files("a/b", names, "I-Quality") == names[1:2]
    with pytest.raises(ModelError, match="from: I-Compact, I-Quality, Quality"):
        choose_files("a/b", names, None)


def test_two_models_of_one_quant_are_not_guessed_between():
    with pytest.raises(ModelError, match=r"several files.*M-27B-Q8_0, M-9B-Q8_0"):
        choose_files("a/b", ["M-9B-Q8_0.gguf", "M-27B-Q8_0.gguf"], "Q8_0")


@pytest.fixture
def hub(hub):
    hub.repos["a/b"] = {"M-Q8_0.gguf": WEIGHTS, "mmproj-Q8_0.gguf": b"x"}
    return hub


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_downloads_once_and_then_works_offline(hub, capsys):
    path = resolve_model("a/b:q8_0")
    assert path.read_bytes() == WEIGHTS
    printed = capsys.readouterr()
    assert printed.out == "" and "100.0/100.0 kB" in printed.err
    hub.down = True
    assert resolve_model("a/b:Q8_0") == resolve_model("hf.co/a/b") == path
    assert hub.downloads == [("M-Q8_0.gguf", 0)]
    with pytest.raises(ModelError, match="Cannot reach the hub"):
        resolve_model("a/b:Q4_0")


def test_a_connection_that_keeps_dropping_is_resumed(hub):
    hub.cut_after = 30_000
    assert resolve_model("a/b:Q8_0").read_bytes() == WEIGHTS
    assert [start for _, start in hub.downloads] == [0, 30_000, 60_000, 90_000]


@pytest.mark.parametrize("ignore_range", [False, True])
def test_a_huge_file_is_asked_for_in_ranges(hub, monkeypatch, ignore_range):
    monkeypatch.setattr(download, "MAX_RANGE_BYTES", 40_000)
    hub.ignore_range = ignore_range
    assert resolve_model("a/b:Q8_0").read_bytes() == WEIGHTS
    assert [start for _, start in hub.downloads] == ([0] if ignore_range else [0, 40_000, 80_000])
    assert hub.bytes_sent == len(WEIGHTS)


def test_a_mirror_may_end_in_a_slash(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/")
    listing = find_or_list("a/b", None)
    assert listing.url(listing.files["M-Q8_0.gguf"]).startswith(f"{hub.url}/a/b/")


def test_waiting_for_another_download_is_announced(tmp_path, monkeypatch):
    other, said = FileLock(tmp_path / ".lock"), []
    monkeypatch.setattr(cache_dir, "QUIET_SECONDS", 0)
    stderr = SimpleNamespace(write=lambda text: (said.append(text), other.release()))
    with other, redirect_stderr(stderr), cache_dir.writing_to(tmp_path):
        assert "Waiting for another pintpot" in said[0]
        with pytest.raises(TimeoutError):
            other.acquire(timeout=0)


def test_an_encoders_header_is_read_on_windows_too(hub, tmp_path, monkeypatch):
    hub.repos["a/b"]["mmproj-F16.gguf"] = write_mmproj(tmp_path / "mmproj.gguf").read_bytes()
    file = Companion("mmproj-F16.gguf", find_or_list("a/b", None))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))  # it cannot delete a mapping
    header = open_mmproj(*companion_header(file))
    assert file.find() is None
    assert header.tensors.keys() == open_mmproj(file.fetch()).tensors.keys()


@pytest.mark.parametrize("ignore_range", [False, True])
def test_the_next_run_resumes(hub, ignore_range):
    hub.fail_from = 40_000
    with pytest.raises(ModelError, match=r"stopped at 40,000 of 100,000 bytes.*will resume"):
        resolve_model("a/b:Q8_0")
    hub.fail_from, hub.ignore_range, hub.downloads = None, ignore_range, []
    hub.repos["a/b"]["README.md"] = b"a new commit"
    assert resolve_model("a/b:Q8_0").read_bytes() == WEIGHTS
    assert hub.downloads == [("M-Q8_0.gguf", 40_000)]


def test_a_replaced_file_is_not_joined_to_the_old_part(hub):
    hub.fail_from = 40_000
    with pytest.raises(ModelError, match="stopped"):
        resolve_model("a/b:Q8_0")
    hub.fail_from, hub.repos["a/b"]["M-Q8_0.gguf"] = None, WEIGHTS[::-1]
    assert resolve_model("a/b:Q8_0").read_bytes() == WEIGHTS[::-1]


def test_a_corrupt_download_is_not_kept(hub):
    hub.corrupt = True
    with pytest.raises(ModelError, match="checksum"):
        resolve_model("a/b:Q8_0")
    hub.corrupt = False
    assert resolve_model("a/b:Q8_0").read_bytes() == WEIGHTS


def test_shards_in_a_subfolder(hub, standin):
    shards = files_of(standin(shards=3).parent)
    hub.repos["a/b"] |= {f"sub/{name}": data for name, data in shards.items()}
    found = open_checkpoint(resolve_model("a/b:UD_IQ4_XS"))
    assert found.tensors.keys() == open_checkpoint(standin()).tensors.keys()


@pytest.mark.parametrize("down", [False, True])
def test_what_huggingface_hub_has_downloaded_is_used(hub, tmp_path, down):
    from huggingface_hub import HfApi

    home, commit = tmp_path / "shared/models--a--b", HfApi(hub.url).model_info("a/b").sha
    path = home / "snapshots" / commit / "M-Q8_0.gguf"
    for file, data in ((path, WEIGHTS), (home / "refs/main", commit.encode())):
        file.parent.mkdir(parents=True)
        file.write_bytes(data)
    hub.down = down
    assert (resolve_model("a/b:Q8_0"), hub.downloads) == (path, [])


@pytest.mark.parametrize("held", [WEIGHTS, WEIGHTS[::-1]], ids=["same", "replaced"])
def test_an_earlier_commits_file_is_used_if_it_is_unchanged(hub, tmp_path, monkeypatch, held):
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.setenv("DISK", str(tmp_path))
    monkeypatch.setenv("HUGGINGFACE_HUB_CACHE", "$DISK/older")
    home = tmp_path / "older/models--a--b"
    blob, link = home / "blobs" / hashlib.sha256(held).hexdigest(), home / "snapshots/1/M-Q8_0.gguf"
    for path in (blob, link):
        path.parent.mkdir(parents=True)
    blob.write_bytes(held)
    link.symlink_to(f"../../blobs/{blob.name}")
    assert fetch_model("a/b", "Q8_0").read_bytes() == WEIGHTS
    assert bool(hub.downloads) == (held != WEIGHTS)


def test_refusals_come_before_the_download(hub, tmp_path, monkeypatch):
    with pytest.raises(ModelError, match="Check the spelling"):
        resolve_model("a/nothing")
    with pytest.raises(ModelError, match="There is no model at 'models/typo"):
        resolve_model("models/typo.gguf")
    hub.gated = True
    with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
        resolve_model("a/b")
    hub.gated = False
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=99_999))
    with pytest.raises(ModelError, match=r"GB is free.*PINTPOT_CACHE"):
        resolve_model("a/b")
    (tmp_path / "file").touch()
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path / "file"))
    with pytest.raises(ModelError, match="Cannot write to"):
        resolve_model("a/b")
    assert hub.downloads == []


def test_a_listed_name_cannot_leave_the_cache(hub):
    hub.repos["a/b"] = {"../../M-Q8_0.gguf": WEIGHTS}
    with pytest.raises(ModelError, match="has no GGUF"):
        resolve_model("a/b:Q8_0")


def test_awq_is_refused_before_its_weights_are_fetched(hub):
    config = json.dumps({**LLAMA, "quantization_config": {"quant_method": "awq"}})
    hub.repos["a/b"] = {"model.safetensors": WEIGHTS, "config.json": config.encode()}
    with pytest.raises(ModelError, match="AWQ"):
        resolve_model("a/b")
    assert hub.downloads == [("config.json", 0)]


def test_the_demo_is_stored_as_q8_0_with_adjacent_rotary_pairs(hub, tmp_path):
    hub.repos[DEMO_REPO] = files_of(write_folder(tmp_path / "source", tokenizer=TOKENIZER))
    path = resolve_model("demo")
    checkpoint = open_checkpoint(path)
    assert (checkpoint.name, checkpoint.row_order) == ("SmolLM2-360M-Instruct", "gguf")
    assert checkpoint.vocabulary.eos_ids == (3,)
    paired = [row for i in range(16) for row in (i, i + 16)]
    for part, order in (("q", paired + [row + 32 for row in paired]), ("k", paired), ("v", ...)):
        stored = checkpoint.tensors[f"blk.0.attn_{part}.weight"]
        source = llama_tensors()[f"model.layers.0.self_attn.{part}_proj.weight"]
        np.testing.assert_allclose(dequantize(stored.data, "Q8_0"), source[order], atol=0.02)
    hub.down = True
    assert resolve_model("demo") == path
