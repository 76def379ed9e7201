"""An export is the plan: importing it gives the same settings, and its target takes it."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pintpot.migrate.command_line import flags_for, shell_command
from pintpot.migrate.export.llama_cpp import llama_flags
from pintpot.migrate.export.services import compose_file, systemd_unit
from pintpot.migrate.launch import find_launches
from tests.oracles import llama_cpp
from tests.oracles.required import missing

AWKWARD = 'it\'s $HOME `id` %h "q" \\n; #1: {a} \u00e9'
MACHINE = ("--vram", "0", "--ram", "8GiB")
KEPT_BY_ALL = ("model", "ctx_size", "parallel")
KEPT_BY_LLAMA = (*KEPT_BY_ALL, "ubatch_size", "threads", "cache_type_k", "cache_type_v")

# Import straightens curly quotes and odd spaces, so no text here has them.
text = st.text("ab\u00e9 '\"\\$%`#;&|<>(){}[]*~!:,=-^@\n", min_size=1, max_size=12)
flags = st.fixed_dictionaries(
    {},
    optional={
        "--ctx-size": st.integers(64, 4096),
        "--parallel": st.integers(1, 8),
        "--ubatch-size": st.integers(8, 4096),
        "--threads": st.integers(1, 2),
        "--cache-type-k": st.sampled_from(["f16", "q8_0"]),
        "--cache-type-v": st.sampled_from(["f16", "q8_0"]),
        "--cache-ram": st.integers(0, 999),
        "--port": st.integers(1, 65535),
        "--temp": st.floats(0, 2),
        "--top-k": st.integers(0, 99),
        "--n-predict": st.integers(0, 99),
        "--alias": text,
        "--chat-template-kwargs": st.dictionaries(text, text, min_size=1).map(json.dumps),
        "--reasoning": st.sampled_from(["on", "off"]),
        "--mlock": st.just("true"),
        "--mmap": st.just("false"),
        "--context-shift": st.just("true"),
    },
).map(lambda chosen: [f"{name}={value}" for name, value in chosen.items()])


@pytest.fixture(scope="module")
def model(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "my $models, 100%"
    folder.mkdir()
    return shutil.copy(standin(), folder / "q.gguf")


def exported(cli, target, *words):
    result = cli("export", target, *words)
    assert result.status == 0, result.err
    return result.out


def planned(cli, *words):
    result = cli("plan", "--json", *words)
    assert result.status == 0, result.err
    return json.loads(result.out)["settings"]


@settings(max_examples=10)
@given(flags)
def test_importing_an_export_gives_the_same_settings(cli, imported, model, flags):
    words = ["-m", model, *MACHINE, *flags]
    plan = planned(cli, *words)
    asked = imported(shlex.join(["pintpot", "serve", *flags, "-m", str(model)]))["settings"]
    back = {}
    for target in ("compose", "systemd", "llama.cpp", "vllm"):
        result = imported(exported(cli, target, *words))
        back[target] = result["settings"]
        assert result["conflicts"] == [] and not any("left out" in x for x in result["notes"])

    assert back["compose"] | {"host": "127.0.0.1"} == back["systemd"]
    wanted = asked | {key: plan[key] for key in KEPT_BY_LLAMA}
    assert {key: back["systemd"].get(key) for key in wanted} == wanted
    assert {key: back["llama.cpp"].get(key) for key in wanted} == wanted
    for key in (*KEPT_BY_ALL, "port", "temperature", "top_k", "n_predict"):
        assert key not in wanted or back["vllm"][key] == wanted[key]


@settings(max_examples=100)
@given(st.lists(text, min_size=1, max_size=3))
def test_any_text_stays_one_word_in_every_kind_of_file(values):
    chosen = {"model": "a/b", "host": "0.0.0.0", "port": 1, "device": "cpu"}
    chosen |= zip(("alias", "api_key", "cors_origins"), values, strict=False)
    lines = [["pintpot", "serve"], *flags_for(chosen)]
    environ = {"LLAMA_ARG_HOST": values[0]}
    script = "#!/bin/sh\n" + shell_command(lines, environ)
    for file in (script, systemd_unit(chosen, environ), compose_file(chosen, environ)):
        (launch,) = find_launches(file)
        assert launch.words == [word for line in lines[1:] for word in line], file
        assert launch.environ == environ, file


@pytest.mark.parametrize(
    "vram",
    ["8GiB", *(pytest.param(x, marks=pytest.mark.full) for x in ("0", "24GiB", "12GiB,12GiB"))],
)
def test_an_export_plans_as_its_source_did(cli, standin, vram):
    machine = ("--vram", vram, "--ram", "32GiB")
    words = ("-m", standin("full", "ud_iq4_xs", sparse=True), *machine)
    file = exported(cli, "compose", *words)
    assert ("driver: nvidia" in file) == (vram != "0")
    (launch,) = find_launches(file)
    assert planned(cli, *launch.words, *machine) == planned(cli, *words)


def test_placement_for_other_servers(cli, imported, standin):
    words = ("-m", standin("full", "ud_iq4_xs", sparse=True), "--ram", "32GiB", "--vram")
    small = imported(exported(cli, "llama.cpp", *words, "11GiB"))["settings"]
    assert small["n_gpu_layers"] == 41 and 0 < small["n_cpu_moe"] <= 40
    assert "expert_cache" not in small and "device" not in small
    assert "--tensor-parallel-size 2" in exported(cli, "vllm", *words, "16GiB,16GiB")


def test_llama_cpp_is_left_to_find_a_gpu_that_pintpot_cannot_drive(cli, model):
    assert "--n-gpu-layers" not in exported(cli, "llama.cpp", "-m", model, *MACHINE)
    old_gpu = ("--gpu", "GTX 1080 Ti", "--device", "cuda")
    assert "--n-gpu-layers" not in exported(cli, "llama.cpp", "-m", model, *old_gpu)
    assert "--n-gpu-layers 0" in exported(cli, "llama.cpp", "-m", model, "--device", "cpu")


def test_speculation_yarn_and_images_are_exported(cli, imported, model):
    words = "--spec-type ngram --draft-max 4 --image-max-tokens 99 --no-mmproj -c 524288"
    wanted = {
        "spec_type": "ngram",
        "spec_draft_n_max": 4,
        "image_max_tokens": 99,
        "no_mmproj": True,
    }
    wanted |= {"rope_scaling": "yarn", "rope_scale": 2, "yarn_orig_ctx": 262144}
    for target in ("systemd", "llama.cpp", "vllm"):
        back = imported(exported(cli, target, "-m", model, *MACHINE, *words.split()))["settings"]
        assert {key: back.get(key) for key in wanted} == wanted, target


def test_llama_cpp_gets_the_nearest_kv_type_that_it_has(cli, model):
    words = "-m", model, *MACHINE, "-ctk", "had_q8_0", "-ctv", "turbo4"
    result = cli("export", "llama.cpp", *words)
    assert "--cache-type-k q8_0" in result.out and "--cache-type-v q4_0" in result.out
    assert "no turbo4" in result.err and "hadamard" not in result.err  # it rotates too
    plain = *MACHINE, "-ctk", "q8_0", "--no-k-cache-hadamard"
    assert "--no-k-cache-hadamard" in exported(cli, "systemd", "-m", model, *plain)


def test_repacking_is_a_choice_for_pintpot_alone(cli, model):
    words = "-m", model, *MACHINE, "-t", 2
    assert "--repack" in exported(cli, "systemd", *words)
    for target in ("llama.cpp", "vllm"):
        result = cli("export", target, *words)
        assert result.status == 0 and "--repack" not in result.out + result.err


def test_llama_cpp_gets_an_encoder_on_the_hub_as_a_url():
    chosen = {"mmproj": "a/b:v.gguf", "cache_type_k": "f16", "cache_type_v": "f16"}
    flags = llama_flags(chosen | {"ubatch_size": 1})
    assert ["--mmproj-url", "https://huggingface.co/a/b/resolve/main/v.gguf"] in flags
    assert "--mmproj" not in (words[0] for words in flags)


def test_a_file_of_keys_is_never_left_out(cli, model):
    words = "-m", model, *MACHINE, "--api-key-file", "keys.txt"
    for target in ("compose", "systemd", "llama.cpp"):
        assert "keys.txt" in exported(cli, target, *words)
    result = cli("export", "vllm", *words)
    assert (result.status, result.out) == (1, "") and "VLLM_API_KEY" in result.err


def test_what_a_target_lacks_is_named(cli, model):
    result = cli("export", "vllm", "-m", model, *MACHINE, "--context-shift", "--api-key", "k")
    assert "vLLM has nothing like them: --context-shift." in result.err
    assert "may not read this GGUF" in result.err and "holds the API key" in result.err


def test_vllm_gets_the_parsers_of_the_models_format(cli, model):
    assert "--reasoning-parser qwen3" in exported(cli, "vllm", "-m", model, *MACHINE)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [("--top-p", 7, "top_p"), ("--port", 0, "--port"), ("--ram", "1MiB", "short")],
)
def test_what_would_not_start_is_not_exported(cli, model, flag, value, message):
    result = cli("export", "systemd", "-m", model, "--vram", 0, flag, value)
    assert (result.status, result.out) == (1, "") and message in result.err


def test_the_real_llama_server_starts_with_the_whole_context_in_each_slot(cli, model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    asked = (
        "-c 1024 -np 2 -t 1 -ctk q8_0 -ctv q8_0 --temp 0.25 --top-k 7 -l 5+1 -n 9 --reasoning off "
        "--preserve-thinking --no-mmap --no-webui --max-queue 3 --slot-save-path x --api-key k"
    )
    alias = AWKWARD.replace("\\", "")
    words = ("-m", model, *MACHINE, "--port", port, "-a", alias, *asked.split())
    script = "exec " + exported(cli, "llama.cpp", *words)
    folder = Path(llama_cpp.program("llama-server")).parent
    environ = {"PATH": f"{folder}{os.pathsep}{os.defpath}", "HOME": str(tmp_path)}
    url, key = f"http://127.0.0.1:{port}", {"Authorization": "Bearer k"}
    with (
        (log := tmp_path / "log").open("wb") as file,
        subprocess.Popen(
            ["/bin/sh", "-c", script], env=environ, stdout=file, stderr=file
        ) as server,
        httpx.Client(base_url=url, headers=key, timeout=120, trust_env=False) as client,
    ):
        try:
            assert llama_cpp._wait_until_ready(server, client), log.read_text()[-2000:]
            props = client.get("/props").json()
        finally:
            server.kill()
    defaults = props["default_generation_settings"]
    assert (props["total_slots"], defaults["n_ctx"], props["model_alias"]) == (2, 1024, alias)
    assert (defaults["params"]["temperature"], defaults["params"]["top_k"]) == (0.25, 7)


@pytest.mark.parametrize("vram", ["0", "24GiB"])
def test_docker_compose_reads_the_export(cli, model, tmp_path, vram):
    name = "docker-compose"
    program = shutil.which(name, path=os.environ.get("DOCKER_COMPOSE_BIN")) or shutil.which(name)
    if not program:
        missing("needs docker-compose: put it on PATH, or set DOCKER_COMPOSE_BIN to its folder")
    cache = tmp_path / "cache"
    words = ("-m", model, "--vram", vram, "-a", AWKWARD, "--mlock", "--slot-save-path", cache)
    (tmp_path / "compose.yaml").write_text(exported(cli, "compose", *words))
    done = subprocess.run(
        [program, "config", "--format", "json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    service = json.loads(done.stdout.replace("$$", "$"))["services"]["pintpot"]
    assert {AWKWARD, str(model)} <= set(service["command"])
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", 8080)]
    binds = {x["source"]: x.get("read_only") for x in service["volumes"] if x["type"] == "bind"}
    assert binds == {str(model): True, str(cache): None}


def test_the_exported_image_is_built_from_all_that_our_own_is(cli, model):
    def copied(text):
        lines = [line.split() for line in text.splitlines() if "--from" not in line]
        return [name for words in lines if words[:1] == ["COPY"] for name in words[1:-1]]

    ours = copied((Path(__file__).parents[2] / "Dockerfile").read_text())
    assert "src" in ours and copied(exported(cli, "compose", "-m", model, *MACHINE)) == ours


def test_a_service_keeps_its_prompts_in_its_own_cache_folder(cli, model, monkeypatch, tmp_path):
    monkeypatch.delenv("PINTPOT_CACHE", raising=False)
    texts = [exported(cli, target, "-m", model, *MACHINE) for target in ("compose", "systemd")]
    assert not any(flag in text for text in texts for flag in ("--slot-save", "--cache-disk"))
    assert "- cache:/root/.cache" in texts[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PINTPOT_CACHE", "cache")
    for target in ("compose", "systemd"):
        assert str(tmp_path / "cache") in exported(cli, target, "-m", model, *MACHINE)
    assert "PINTPOT_CACHE" not in exported(cli, "llama.cpp", "-m", model, *MACHINE)


def test_a_folder_of_links_is_mounted_with_what_they_lead_to(cli, model, tmp_path):
    (tmp_path / "q.gguf").symlink_to(model)
    (launch,) = find_launches(exported(cli, "compose", "-m", tmp_path, *MACHINE))
    assert {str(tmp_path), str(model.parent)} <= launch.mounts.keys()


def test_systemd_reads_the_export(cli, model, tmp_path):
    program = shutil.which("systemd-analyze") or pytest.skip("needs systemd-analyze")
    unit = exported(cli, "systemd", "-m", model, *MACHINE, "-a", AWKWARD, "--mlock")
    assert sys.executable in unit and "LimitMEMLOCK=infinity" in unit
    (file := tmp_path / "pintpot.service").write_text(unit)
    done = subprocess.run([program, "verify", file], capture_output=True, text=True)
    assert done.returncode == 0 and "pintpot.service" not in done.stderr, done.stderr
