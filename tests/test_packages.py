"""What a stranger installs: a wheel or a git URL, with the newest dependencies, far from here."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys

import httpx
import pytest

from tests.oracles.required import missing
from tests.support.command import pintpot, served
from tests.support.paths import ROOT

CLEAN = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=CLEAN, **options)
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
    run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}")
    check_serves(python, standin(), tmp_path)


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
