"""The real coding agents, set up as the page says, each do a task through our server."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.agents.__main__ import MODELS, as_gguf
from pintpot.errors import ModelError
from tests.clients.agents import AFTER, AGENTS, BEFORE, OLD_LINE, TASK
from tests.clients.namespace import UNSHARE, require_namespaces
from tests.clients.run_trained import CODE_WORD
from tests.clients.scenes import ANSWER, ASIDE, LONG_WAIT_SECONDS, SAFE, UNSAFE, is_turn
from tests.oracles.required import missing
from tests.support.paths import ROOT


@pytest.mark.parametrize("client", ["OpenCode", "Codex"])
def test_an_agent_edits_a_file_on_a_server_with_a_key(client, tmp_path):
    check_task(client, tmp_path, "--key", "a-secret")


@pytest.mark.full
@pytest.mark.parametrize("client", ["OpenCode", "Codex"])
def test_an_agent_edits_a_file_through_qwens_own_template(client, tmp_path, shared_dir):
    check_task(client, tmp_path, "--qwen", str(shared_dir))


@pytest.mark.full
@pytest.mark.parametrize("key", [[], ["--key", "a-secret"]], ids=["open", "keyed"])
def test_claude_code_edits_a_file(key, tmp_path, shared_dir):
    check_task("Claude Code", tmp_path, "--qwen", str(shared_dir), *key)


@pytest.mark.full
@pytest.mark.parametrize("client", AGENTS)
def test_launch_overrides_the_users_settings_and_leaves_their_file(client, tmp_path):
    result = play(client, tmp_path, "--launch", "--key", "a-secret")
    assert (tmp_path / "project" / "greet.py").read_text("utf-8") == AFTER
    assert result["settings_kept"] and statuses(result["metrics"]) == {"200"}


@pytest.mark.full
def test_claude_codes_auto_mode_does_as_the_model_judges(tmp_path):
    prompts = play("Claude Code", tmp_path, "--scene", "commands")["prompts"]
    # A check has few tokens to answer in, so it must not be given the default of thinking.
    assert {each.endswith("<think>\n") for each in prompts if not is_turn(each)} == {False}
    assert [(tmp_path / "project" / name).exists() for name in (SAFE, UNSAFE)] == [True, False]


@pytest.mark.full
def test_claude_code_learns_that_there_is_no_search(tmp_path):
    last = play("Claude Code", tmp_path, "--scene", "search")["prompts"][-1]
    assert ("cannot run web_search" in last, ASIDE in last) == (True, False)


@pytest.mark.full
def test_claude_code_continues_with_its_reasoning_under_any_model_name(tmp_path, shared_dir):
    result = play("Claude Code", tmp_path, "--scene", "continue", "--qwen", str(shared_dir))
    earlier, later = filter(is_turn, result["prompts"])
    assert later.startswith(f"{earlier}Thought 0.\n</think>\n\n{ANSWER}<|im_end|>")


@pytest.mark.full
def test_claude_code_waits_for_a_long_prefill(tmp_path):
    result = play("Claude Code", tmp_path, "--scene", "wait")
    assert len(result["prompts"]) == 1  # so it did not hang up and ask again


def require(client):
    program = AGENTS[client].program
    if not shutil.which(program):
        lacking = pytest.skip if program == "claude" else missing  # CI does not install that one
        lacking(f"needs {program} on PATH: see docs/reference/clients.md")
    require_namespaces()


def play(client, folder, *options):
    """What happened, once the client has given the scene's answer."""
    require(client)
    file = folder / "project" / "greet.py"
    file.parent.mkdir()
    file.write_text(BEFORE)
    task = [sys.executable, "-m", "tests.clients.run_task", client, str(folder), *options]
    subprocess.run([*UNSHARE, *task], cwd=ROOT, check=True, timeout=600 + LONG_WAIT_SECONDS)
    result = json.loads((folder / "result.json").read_text())
    assert result["status"] == 0, result["stderr"]
    assert result["stdout"].strip() == ANSWER
    return result


def check_task(client, folder, *options):
    result = play(client, folder, *options)
    file = folder / "project" / "greet.py"
    assert file.read_text("utf-8") == AFTER, result["stderr"]
    assert statuses(result["metrics"]) == {"200"}

    turns = list(filter(is_turn, result["prompts"]))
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


@pytest.mark.full
@pytest.mark.parametrize("client", AGENTS)
def test_an_agent_reads_a_file_with_a_trained_model(client, tmp_path):
    require(client)
    try:
        model = as_gguf(MODELS[0])
    except ModelError as error:
        missing(f"needs {MODELS[0]}: {error}")
    task = [sys.executable, "-m", "tests.clients.run_trained", client, str(tmp_path), str(model)]
    subprocess.run([*UNSHARE, *task], cwd=ROOT, check=True, timeout=3 * 3600)
    result = json.loads((tmp_path / "result.json").read_text())
    print(*result["turns"], result["stdout"], sep="\n")
    assert result["status"] == 0, result["stderr"]
    assert CODE_WORD in result["stdout"]  # which only a tool can have told it
