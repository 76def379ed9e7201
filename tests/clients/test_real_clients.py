"""The real coding agents, set up as the page says, each edit a file through our server."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.clients.agents import AFTER, AGENTS, BEFORE, OLD_LINE, TASK
from tests.clients.namespace import UNSHARE, require_namespaces
from tests.clients.run_task import ANSWER
from tests.oracles.required import missing

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("client", ["OpenCode", "Codex"])
def test_an_agent_edits_a_file_on_a_server_with_a_key(client, tmp_path):
    require(client)
    check_task(client, tmp_path, "--key", "a-secret")


@pytest.mark.full
@pytest.mark.parametrize("client", ["OpenCode", "Codex"])
def test_an_agent_edits_a_file_through_qwens_own_template(client, tmp_path, shared_dir):
    require(client)
    check_task(client, tmp_path, "--qwen", str(shared_dir))


@pytest.mark.full
@pytest.mark.parametrize("key", [[], ["--key", "a-secret"]], ids=["open", "keyed"])
def test_claude_code_edits_a_file(key, tmp_path, shared_dir):
    if not shutil.which("claude"):  # CI does not install it, so it is never required
        pytest.skip("needs claude on PATH: see docs/clients.md")
    check_task("Claude Code", tmp_path, "--qwen", str(shared_dir), *key)


def require(client):
    if not shutil.which(AGENTS[client].program):
        missing(f"needs {AGENTS[client].program} on PATH: see docs/clients.md")


def check_task(client, folder, *options):
    require_namespaces()
    file = folder / "project" / "greet.py"
    file.parent.mkdir()
    file.write_text(BEFORE)
    task = [sys.executable, "-m", "tests.clients.run_task", client, str(folder), *options]
    subprocess.run([*UNSHARE, *task], cwd=ROOT, check=True, timeout=600)
    result = json.loads((folder / "result.json").read_text())

    assert result["status"] == 0, result["stderr"]
    assert file.read_text("utf-8") == AFTER, result["stderr"]
    assert result["stdout"].strip() == ANSWER
    assert statuses(result["metrics"]) == {"200"}

    turns = [prompt for prompt in result["prompts"] if '"parameters"' in prompt]
    assert len(turns) == 3  # so nothing was tried twice
    assert TASK in turns[0]
    assert OLD_LINE not in turns[0]
    assert OLD_LINE in turns[1]  # the tool's result
    calls = AGENTS[client].calls(file)
    if client == "Claude Code":  # it writes a default into the call that it sends back
        default = "<parameter=replace_all>\nfalse\n</parameter>\n"
        calls[1] = calls[1].replace("<function=Edit>\n", f"<function=Edit>\n{default}")
    for index, (earlier, later) in enumerate(pairwise(turns)):
        # Recurrent state cannot be rewound, so the cache needs a turn back just as it was written.
        assert later.startswith(f"{earlier}Thought {index}.\n</think>\n\n{calls[index]}<|im_end|>")


def statuses(metrics):
    return {
        sample.labels["status"]
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
        if sample.name == "pintpot_http_responses_total" and sample.labels["route"] != "other"
    }
