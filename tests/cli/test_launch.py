"""`launch`, `ps` and `stop`. The agent here is a stand-in; tests/clients launches the real ones."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from pintpot.cli.server_client import ServerClient
from pintpot.errors import PintpotError
from pintpot.runtime.catalog import LocalModels
from pintpot.runtime.switcher import Switcher
from pintpot.server.http.access import Access
from tests.support.command import command
from tests.support.model_files.gguf_edit import rewrite
from tests.support.scripted import scripted_runtime, serving
from tests.support.stores import in_ollama, put

AGENT = f"""#!{sys.executable}
import json, os, sys
with open(os.environ["SEEN"], "w") as file:
    json.dump({{"words": sys.argv[1:], "env": dict(os.environ)}}, file)
if "wait" in sys.argv:
    print("running", flush=True)
    sys.stdin.read()
sys.exit(7)
"""


@pytest.fixture
def seen(root, monkeypatch):
    for name in ("claude", "codex", "opencode"):
        put(root / "bin" / name, AGENT.encode()).chmod(0o755)
    monkeypatch.setenv("PATH", f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SEEN", str(root / "seen.json"))
    return lambda: json.loads((root / "seen.json").read_text())


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def keyed():
    runtime, _ = scripted_runtime(settings={"alias": 'it\'s "mine"'})
    with closing(runtime), serving(runtime, 5, access=Access(["a-secret"])) as url:
        yield url


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_an_agent_is_told_of_a_running_server(cli, root, seen, keyed, monkeypatch, agent):
    assert "PINTPOT_API_KEY" in cli("launch", agent, "--url", keyed).err
    monkeypatch.setenv("PINTPOT_API_KEY", "a-secret")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    assert cli("launch", agent, "--url", f"{keyed}/v1/", "--", "-m", "a b").status == 7
    words, env = seen()["words"], seen()["env"]
    assert words[-2:] == ["-m", "a b"] and "a-secret" not in str(words)
    assert not (root / "home").exists()
    if agent == "claude":
        assert (env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_MODEL"]) == (keyed, 'it\'s "mine"')
        assert (env["ANTHROPIC_AUTH_TOKEN"], env["ANTHROPIC_API_KEY"]) == ("a-secret", "")
        assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "2048"
    elif agent == "codex":
        assert f'model_providers.pintpot.base_url="{keyed}/v1"' in words
        assert {"model_context_window=2048", r'model="it' + "'s" + r' \"mine\""'} <= set(words)
    else:
        provider = json.loads(env["OPENCODE_CONFIG_CONTENT"])["provider"]["pintpot"]
        assert provider["options"]["baseURL"] == f"{keyed}/v1"
        assert provider["models"]['it\'s "mine"']["limit"]["context"] == 2048


@pytest.mark.parametrize("name", ['it\'s "mine"', "a/b:Q8_0"])
def test_nothing_is_pulled_for_a_server_of_one_model(cli, hub, seen, keyed, standin, name):
    hub.repos["a/b"] = {"M-Q8_0.gguf": standin("tiny", "q8_0").read_bytes()}
    port = keyed.rpartition(":")[2]
    result = cli("launch", "codex", "--port", port, "--api-key", "a-secret", "-m", name)
    assert result.status == 7 and hub.downloads == []
    assert ("answers to" in result.err) == (name == "a/b:Q8_0")


@pytest.fixture
def several(root, standin):
    """A server of a model for chat, one for embeddings, and one that it cannot run."""
    model = standin("tiny-llama", "Q8_0")
    in_ollama(root, "chat:latest", model.read_bytes())
    for name, keys in (
        ("embed", {"llama.pooling_type": 3}),
        ("bert", {"general.architecture": "bert"}),
    ):
        rewrite(model, root / name, keys)
        in_ollama(root, f"{name}:latest", (root / name).read_bytes())
    catalog = LocalModels(lambda entry: scripted_runtime(settings={"alias": entry.name})[0])
    with closing(Switcher(catalog)) as models, serving(models, 5) as url:
        yield ServerClient(url)


def test_an_agent_is_never_given_an_embedding_model_unasked(cli, seen, several):
    several.call("/models/load", {"model": "embed"})
    assert cli("launch", "codex", "--url", several.address).status == 7
    assert 'model="chat:latest"' in seen()["words"]


def test_ps_shows_the_loaded_model_until_stop_unloads_it(cli, several):
    def run(*words):
        return cli(*words, "--url", several.address)

    several.call("/models/load", {"model": "chat", "keep_alive": "1h"})
    with pytest.raises(PintpotError, match=r"bert:latest cannot be run.*architecture 'bert'"):
        several.call("/models/load", {"model": "bert"})
    assert "no model called" in run("stop", "other").err
    assert run("stop", "embed").out == "embed:latest is not loaded.\n"
    _, row = run("ps").out.splitlines()
    assert row.startswith("chat:latest ") and " 2048 " in row and row.endswith(" from now")
    assert run("stop", "chat").out == "Unloaded chat:latest.\n"
    assert len(run("ps").out.splitlines()) == 1
    assert run("stop").out == "No model is loaded.\n"


def test_what_is_missing_is_named(cli, seen, port, monkeypatch):
    for name in ("ps", "stop"):
        assert "No server is running" in cli(name, "--port", port).err
    assert "pintpot pull" in cli("launch", "codex", "--port", port).err
    monkeypatch.setenv("PATH", "")
    assert "npm install -g @openai/codex" in cli("launch", "codex", "--port", port).err


@pytest.mark.full
def test_a_server_is_started_shared_and_stopped_after_the_last_agent(
    cli, root, seen, standin, port
):
    in_ollama(root, "tiny:latest", standin().read_bytes())
    line = command("launch", "codex", "--port", port, "-c", 4096, "--", "wait")

    def launch():
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert process.stdout.readline() == "running\n"
        return process

    with launch() as first, launch() as second:
        assert {'model="tiny:latest"', "model_context_window=4096"} <= set(seen()["words"])
        first.stdin.close()
        assert first.wait(60) == 7
        _, row = cli("ps", "--port", port).out.splitlines()
        assert row.startswith("tiny:latest ") and "MiB RAM" in row and " 4096 " in row
        second.terminate()
        assert second.wait(60) == 143
    assert "No server is running" in cli("ps", "--port", port).err


@pytest.mark.full
def test_a_server_that_cannot_start_says_why(cli, root, seen, port):
    result = cli("launch", "codex", "--port", port, "-m", put(root / "bad.gguf", b"no model"))
    assert result.status == 1 and "bad.gguf" in result.err and "did not start" in result.err
