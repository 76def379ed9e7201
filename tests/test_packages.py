"""What a stranger installs: a wheel or a git URL, with the newest dependencies, far from here."""

import json
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from tests.oracles.required import missing
from tests.support.command import pintpot, served
from tests.support.paths import ROOT
from tests.support.stores import put, store_variables

CLEAN = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
GIT_URL = f"git+{ROOT.as_uri()}"
# It stands in for Claude Code; tests/clients launches the real agents.
AGENT = f"""#!{sys.executable}
import os, anthropic
ask = {{"model": os.environ["ANTHROPIC_MODEL"], "messages": [{{"role": "user", "content": "Hi"}}]}}
reply = anthropic.Anthropic().messages.create(max_tokens=3, **ask)
print(reply.model, reply.usage.output_tokens)
"""


def run(*command, env=CLEAN, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def fresh_python(version, folder):
    found = shutil.which(f"python{version}")
    # pyenv keeps a shim on PATH for each version, but only those of the chosen ones start.
    if not found or subprocess.run([found, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs a python{version} on PATH that starts")
    run(found, "-m", "venv", folder / "venv")
    return folder / "venv" / "bin" / "python"


def check_serves(python, model, folder):
    where = run(python, "-c", "import pintpot; print(pintpot.__file__)", cwd=folder)
    assert where.startswith(str(folder))
    with served("-m", model, "-c", 512, python=python, cwd=folder, env=CLEAN) as (url, _):
        page = httpx.get(url, headers={"accept": "text/html"}).raise_for_status().text
        assets = re.findall(r'(?:src|href)="([^"#:]+)"', page)
        assert assets
        for asset in assets:
            httpx.get(httpx.URL(f"{url}/").join(asset)).raise_for_status()
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).raise_for_status()
        assert reply.json()["usage"]["completion_tokens"] == 3
    run(python, "-m", "pintpot", "quantize", "--help", cwd=folder)


@pytest.mark.full
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_a_wheel_works_outside_the_checkout(standin, tmp_path, version):
    python = fresh_python(version, tmp_path)
    run("git", "clone", "--quiet", ROOT, tmp_path / "source")
    run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    run(python, "-m", "pip", "install", *tmp_path.glob("*.whl"))
    check_serves(python, standin(), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_a_git_url_installs(standin, tmp_path, version):
    python = fresh_python(version, tmp_path)
    run(python, "-m", "pip", "install", GIT_URL)
    check_serves(python, standin(), tmp_path)


@pytest.fixture
def no_compiler(tmp_path):
    """An environment whose PATH has no compiler, linker, CMake or Ninja."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("git", "make", "sh", "find", "grep", "sed", "touch", "uname"):
        (folder / name).symlink_to(shutil.which(name))
    (folder / "python3").symlink_to(os.path.realpath(sys.executable))
    kept = {name: x for name, x in CLEAN.items() if not re.match("CC$|CXX$|GLSLC$|MAKE", name)}
    return kept | {"PATH": str(folder)}


def check_built_by_zig(folder):
    (module,) = folder.glob("lib/*/site-packages/pintpot/_native*.so")
    assert b"libstdc++" not in module.read_bytes()


@pytest.mark.full
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_with_no_compiler_three_commands_start_an_agent(
    no_compiler, hub, standin, tmp_path, installer
):
    run("python3", "-m", "venv", installed := tmp_path / "venv", env=no_compiler)
    env = no_compiler | {"PATH": f"{no_compiler['PATH']}:{installed / 'bin'}"}
    if installer == "pip":
        run("pip", "install", GIT_URL, env=env)
    else:
        run("pip", "install", "uv", env=env)
        env |= {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": no_compiler["PATH"]}
        run("uv", "tool", "install", GIT_URL, env=env)
        installed = tmp_path / "tools" / "pintpot"
    check_built_by_zig(installed)

    env |= store_variables(tmp_path) | {"HF_ENDPOINT": hub.url}
    hub.repos["owner/tiny"] = {"Tiny-Q8_0.gguf": standin("tiny", "q8_0").read_bytes()}
    run("pintpot", "pull", "owner/tiny", env=env, cwd=tmp_path)

    put(tmp_path / "bin" / "claude", AGENT.encode()).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    said = run("pintpot", "launch", "claude", "--port", port, env=env, cwd=tmp_path, timeout=300)
    assert said == "owner/tiny:Q8_0 3\n"


@pytest.mark.full
def test_with_no_compiler_make_run_serves(no_compiler, standin, tmp_path):
    run("git", "clone", "--quiet", ROOT, clone := tmp_path / "clone")
    line = "make", "run", f"MODEL={standin('tiny', 'q8_0')}", "ARGS=--port 0 --cache-disk 0"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, cwd=clone, env=no_compiler, process_group=0, **pipes) as make:
        try:
            said = ""
            while not (address := re.search(r"Serving .* at (http\S+/v1)", said)):
                more = make.stdout.readline()
                assert more, said[-3000:]
                said += more
            body = {"prompt": "Hi", "max_tokens": 3}
            reply = httpx.post(f"{address[1]}/completions", json=body, timeout=60)
            assert reply.json()["usage"]["completion_tokens"] == 3
        finally:
            os.killpg(make.pid, signal.SIGKILL)
    assert said.count("Vulkan is off") == 1
    check_built_by_zig(clone / ".venv")


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 build")
def test_the_same_build_runs_on_a_cpu_without_avx(standin):
    if not shutil.which("qemu-x86_64"):
        missing("needs qemu-x86_64")
    old = "qemu-x86_64", "-cpu", "Nehalem", sys.executable
    ask = "from pintpot import _native; print(*_native.instruction_sets())"
    assert run(*old, "-c", ask).split() == ["portable"]
    flags = "run", "-m", standin("tiny", "f16"), "-p", "Hi", "-n", "4", "--temp", "0", "-c", "256"
    assert run(*old, "-m", "pintpot", *flags) == pintpot(*flags).stdout


def test_the_compose_file_is_valid_and_its_command_is_ours(tmp_path):
    folder = os.environ.get("DOCKER_COMPOSE_BIN")
    if not (compose := shutil.which("docker-compose", path=folder)):
        missing("needs docker-compose: put it on PATH, or set DOCKER_COMPOSE_BIN")
    text = run(compose, "--profile", "gpu", "config", "--format", "json", cwd=ROOT)
    assert set(json.loads(text)["services"]) == {"cpu", "gpu"}
    for name in ("compose.yaml", "Dockerfile"):
        read = json.loads(pintpot("import", ROOT / name, "--json").stdout)
        assert read["settings"]["model"] == "demo"
        assert not read["conflicts"]
