"""`pull`, `list`, `rm`, and the model that is offered to someone who has none."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import scan_cache_dir

from pintpot.cli import first_model
from pintpot.hub.names import MAIN_REPO
from pintpot.hub.stores import DEMO_FILE
from pintpot.loader import resolve_model
from pintpot.options import Options
from pintpot.runtime import start
from tests.support.model_files.gguf_edit import rewrite
from tests.support.model_files.layouts import mtp_alone
from tests.support.stores import in_hub_layout, in_lm_studio, in_ollama, put
from tools.vision_standin import write_mmproj


@pytest.fixture
def weights(standin):
    return standin("tiny", "q8_0").read_bytes()


def listed(cli, *flags):
    return {each["name"]: each for each in json.loads(cli("list", "--json", *flags).out)}


def files_under(folder):
    return {path for path in folder.rglob("*") if not path.is_dir() and path.name != ".lock"}


def test_a_broken_pull_is_listed_as_unfinished_and_resumes(cli, hub, weights):
    hub.repos["a/b"] = {"M-Q8_0.gguf": weights}
    hub.fail_from = half = len(weights) // 2
    first = cli("pull", "a/b")
    assert first.status == 1 and "will resume" in first.err
    partial = listed(cli)["a/b:Q8_0"]
    assert partial["size"] == half and "not finished" in partial["problem"]
    hub.fail_from, hub.bytes_sent = None, 0
    assert cli("pull", "a/b").out.startswith("a/b:Q8_0 (")
    assert hub.bytes_sent == len(weights) - half
    whole = listed(cli)["a/b:Q8_0"]
    assert (whole["size"], whole["problem"], whole["quant"]) == (len(weights), None, "Q8_0")
    assert Path(whole["path"]).read_bytes() == weights
    assert cli("pull", "a/b:q8_0").status == 0 and hub.bytes_sent == len(weights) - half


@pytest.mark.full
def test_a_pulled_model_starts_offline_with_its_encoder_which_goes_with_the_last_quant(
    cli, hub, root, standin, weights
):
    write_mmproj(encoder := root / "encoder")
    hub.repos["a/b"] = {
        "M-Q8_0.gguf": weights,
        "M-IQ4_XS.gguf": standin().read_bytes(),
        "mmproj-F16.gguf": encoder.read_bytes(),
    }
    assert [cli("pull", f"a/b:{quant}").status for quant in ("Q8_0", "IQ4_XS")] == [0, 0]
    hub.down = True
    assert "several models" in cli("rm", "a/b", "--yes").err
    assert cli("rm", "a/b:IQ4_XS", "--yes").status == 0
    path = listed(cli)["a/b:Q8_0"]["path"]
    with closing(start(Options.of(path, ctx_size=4096, device="cpu"), {})) as runtime:
        assert runtime.has_vision
    assert cli("rm", "a/b", "--yes").status == 0
    assert files_under(root / "cache" / "a--b") == set()


def test_a_second_pull_replaces_a_file_that_changed(cli, hub, root, standin, weights):
    for data in (weights, standin().read_bytes()):
        hub.repos["a/b"] = {"M-Q8_0.gguf": data}
        assert cli("pull", "a/b:Q8_0").status == 0
    assert [path.read_bytes() == data for path in (root / "cache").rglob("*.gguf")] == [True]


@pytest.mark.parametrize(
    ("name", "said"), [("llama3:8b", "Hugging Face"), ("no/such", "no/such"), ("", "Name a model")]
)
def test_what_cannot_be_pulled_says_why(cli, name, said):
    result = cli("pull", *filter(None, [name]))
    assert result.status == 1 and said in result.err


def test_other_programs_models_are_listed_used_in_place_and_never_deleted(cli, hub, root, weights):
    paths = {
        "tiny:latest": in_ollama(root, "tiny:latest", weights),
        "lm/Tiny-GGUF:Q8_0": in_lm_studio(root, "lm/Tiny-GGUF", "Tiny-Q8_0.gguf", weights),
        "new/Tiny:Q8_0": in_hub_layout(root / "llama.cpp", "new/Tiny", "T-Q8_0.gguf", weights),
        "old_Tiny_T-Q8_0": put(root / "llama.cpp" / "old_Tiny_T-Q8_0.gguf", weights),
    }
    before, found = files_under(root), listed(cli)
    assert {name: Path(each["path"]) for name, each in found.items()} == paths
    rows = cli("ls").out.splitlines()
    assert rows[0].split() == ["NAME", "SIZE", "MODIFIED", "STORE"]
    assert {row.split()[0] for row in rows[1:]} == set(paths)
    for name, path in paths.items():
        store = found[name]["store"]
        assert (resolve_model(name), found[name]["size"]) == (path, len(weights))
        assert f"in {store}'s folder" in cli("pull", name).out
        refused = cli("rm", name, "--yes")
        assert refused.status == 1 and f"belongs to {store}" in refused.err
    assert files_under(root) == before and hub.downloads == []


def test_what_is_damaged_in_a_store_hides_nothing_else(cli, root, weights):
    in_ollama(root, "good:latest", weights)
    in_ollama(root, "cut:latest", weights[:100])
    in_ollama(root, "gone:latest", b"x").unlink()
    put(root / "ollama/manifests/registry.ollama.ai/library/bad/latest", b"{not json")
    in_hub_layout(root / "shared", "a/dangling", "M-Q8_0.gguf", b"y").resolve().unlink()
    in_lm_studio(root, "a/split", "M-Q8_0-00001-of-00002.gguf", weights)
    assert list(listed(cli)) == ["good:latest"] and "2 more" in cli("list").err
    assert {name for name, each in listed(cli, "--all").items() if each["problem"]} == {
        "cut:latest",
        "a/split:Q8_0",
    }


def test_rm_asks_first_and_leaves_the_hubs_cache_sound(cli, root, standin, weights):
    doomed = in_hub_layout(root / "shared", "a/b", "M-Q8_0.gguf", weights)
    kept = in_hub_layout(root / "shared", "a/b", "M-IQ4_XS.gguf", standin().read_bytes())
    blob, before = doomed.resolve(), files_under(root)
    assert "--yes" in cli("rm", "a/b:Q8_0").err
    assert [cli("rm", "a/b:Q8_0", typed=typed).status for typed in ("n\n", "\n", "")] == [1] * 3
    assert "Did you mean a/b:Q8_0" in cli("rm", "a/b:IQ4_XS", "a/b:Q8_1", "--yes").err
    assert "no model called" in cli("rm", doomed, "--yes").err
    assert files_under(root) == before
    assert cli("rm", "a/b:Q8_0", typed="y\n").status == 0
    assert before - files_under(root) == {doomed, blob} and kept.exists()
    assert scan_cache_dir(root / "shared").warnings == []
    assert cli("rm", "a/b", "-y").status == 0
    assert files_under(root) == set() and scan_cache_dir(root / "shared").warnings == []


def test_rm_names_each_file_and_takes_only_encoders_and_mtp_layers_along(cli, root, weights):
    files = {"M-Q8_0.gguf": weights, "mmproj-F16.gguf": b"1", "M-IQ4_XS-imatrix.gguf": b"2"}
    links = [in_hub_layout(root / "shared", "a/b", *each) for each in files.items()]
    asked = cli("rm", "a/b", typed="y\n").err
    assert [str(link) in asked for link in links] == [True, True, False]
    assert [link.exists() for link in links] == [False, False, True]


def test_rm_leaves_a_whole_model_that_is_named_like_an_mtp_layer(cli, root, standin, weights):
    layer = mtp_alone(standin(mtp=True), root / "layer.gguf").read_bytes()
    files = {"M-Q8_0.gguf": weights, "mtp-M-Q8_0.gguf": layer, "MTP-M-Q4_0.gguf": weights + b"\0"}
    files["MTP-M-IQ4_KS.gguf"] = b"GGUF that pintpot cannot read"
    links = [in_hub_layout(root / "shared", "a/b", *each) for each in files.items()]
    assert cli("rm", "a/b", "--yes").status == 0
    assert [link.exists() for link in links] == [False, False, True, True]


def test_a_whole_name_is_not_taken_for_a_short_one(cli, root, weights):
    ours, theirs = put(root / "cache" / DEMO_FILE, weights), in_ollama(root, "demo:latest", weights)
    assert cli("rm", "demo", "--yes").status == 0
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_a_variant_that_cannot_be_run_is_not_listed(cli, root, standin):
    rewrite(standin("tiny-llama", "Q8_0"), reranker := root / "x.gguf", {"llama.pooling_type": 4})
    in_ollama(root, "rank:latest", reranker.read_bytes())
    assert listed(cli) == {} and "reranker" in listed(cli, "--all")["rank:latest"]["problem"]


def test_a_repository_whose_best_file_another_program_holds_is_not_downloaded(
    cli, hub, root, weights
):
    hub.repos["a/b"] = {"M-Q8_0.gguf": weights}
    held = in_lm_studio(root, "a/b", "M-Q8_0.gguf", weights)
    assert "in LM Studio's folder" in cli("pull", "a/b").out
    assert resolve_model("a/b") == held


def test_rm_follows_no_link_out_of_the_cache(cli, root, weights):
    own = put(root / "mine" / "M-Q8_0.gguf", weights)
    link = in_hub_layout(root / "shared", "a/b", own.name, b"x")
    link.unlink()
    link.symlink_to(own)
    assert cli("rm", "a/b", "--yes").status == 0 and not link.is_symlink()
    shutil.rmtree(link.parent, ignore_errors=True)
    link.parent.symlink_to(own.parent)
    assert "only linked" in cli("rm", "a/b", "--yes").err
    assert own.read_bytes() == weights


def test_rm_leaves_a_download_that_is_under_way(cli, hub, weights):
    hub.repos["a/b"] = {"M-Q8_0.gguf": weights}
    hub.fail_from = len(weights) // 2
    cli("pull", "a/b")
    with FileLock(Path(listed(cli)["a/b:Q8_0"]["path"]).with_name(".lock")):
        assert "is being downloaded" in cli("rm", "a/b", "--yes").err
    assert cli("rm", "a/b", "--yes").status == 0 and listed(cli) == {}


@pytest.mark.parametrize(("answer", "count"), [(None, 0), (False, 0), (True, 1)])
@pytest.mark.full
def test_the_best_file_is_offered_only_on_a_terminal(
    cli, hub, standin, weights, monkeypatch, answer, count
):
    hub.repos[MAIN_REPO] = {"M-Q8_0.gguf": weights, "M-IQ4_XS.gguf": standin().read_bytes()}
    asked = []
    monkeypatch.setattr(first_model, "can_ask", lambda: answer is not None)
    monkeypatch.setattr(first_model, "confirm", lambda text: asked.append(text) or answer)
    assert first_model.has_or_gets_model(Options.of(ctx_size=2048)) == bool(count)
    names = list(listed(cli))
    assert len(names) == count and all(f"{name} (" in asked[0] for name in names)
    assert bool(asked) == bool(hub.downloads) == (answer is not None)
