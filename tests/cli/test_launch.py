"""`launch`, `ps` and `stop`. The agent here is a stand-in; tests/clients launches the real ones."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from pintpot.server.http.access import Access
from tests.support.command import command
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
        assert "no model called" in cli("stop", "other", "--port", port).err
        assert cli("stop", "tiny", "--port", port).out == "Unloaded tiny:latest.\n"
        assert len(cli("ps", "--port", port).out.splitlines()) == 1
        assert cli("stop", "--port", port).out == "No model is loaded.\n"
        second.terminate()
        assert second.wait(60) == 143
    assert "No server is running" in cli("ps", "--port", port).err


@pytest.mark.full
def test_a_server_that_cannot_start_says_why(cli, root, seen, port):
    result = cli("launch", "codex", "--port", port, "-m", put(root / "bad.gguf", b"no model"))
    assert result.status == 1 and "bad.gguf" in result.err and "did not start" in result.err
