"""The agent's loop, its checks and its guards, against a scripted model."""

from contextlib import closing
from unittest import mock

import pytest

from benchmarks.agents.audit import Audit, audit, compare
from benchmarks.agents.dialects import DIALECTS, Call, Turn
from benchmarks.agents.loop import run_task
from benchmarks.agents.tasks import TASKS
from benchmarks.agents.workspace import Workspace
from pintpot.chat import ToolCall
from pintpot.chat.formats import GRANITE
from tests.chat.formats.test_formats import TEMPLATES
from tests.support.scripted import scripted_runtime, serving

BY_NAME = {task.name: task for task in TASKS}


@pytest.mark.parametrize("api", DIALECTS)
def test_a_task_is_done_through_each_sdk(api):
    fix = {"path": "calc.py", "line": 2, "text": "    return a + b"}
    calls = [ToolCall("read_file", {"path": "calc.py"}), ToolCall("replace_line", fix)]
    turns = [*(GRANITE.write_calls("", [call]) for call in calls), "Fixed."]
    runtime, model = scripted_runtime(
        "llama", context=4096, template=TEMPLATES[GRANITE], settings={"reasoning": "off"}
    )
    model.respond(lambda prompt: turns[prompt.count("<|im_start|>assistant") - 1])
    task, checked = BY_NAME["fix a failing test"], Audit()
    with closing(runtime), serving(runtime, 5) as url:
        run = run_task(task, DIALECTS[api](url, task.request))
        audit(run, url, checked)
    assert (run.solved, run.error, len(run.turns), run.tokens_read_again) == (True, "", 3, 0)
    assert checked == Audit(0, 0, 0)


def test_a_call_that_a_server_leaves_in_the_text_is_run_and_counted_as_help():
    call = ToolCall("write_file", {"path": "VERSION.txt", "text": "2.4.1"})
    turns = iter(Turn(text, [], 0, 0, 0) for text in (GRANITE.write_calls("", [call]), "Done."))
    run = run_task(BY_NAME["write a file"], mock.Mock(ask=lambda: next(turns)))
    assert (run.solved, run.helped, len(run.turns)) == (True, True, 2)


@pytest.mark.parametrize("task", TASKS, ids=BY_NAME)
def test_doing_nothing_solves_no_task(task, tmp_path):
    assert not task.check(Workspace(tmp_path, task.files), task.request)


def test_the_audit_finds_lost_and_altered_calls():
    raw = '<tool_call>[{"arguments": {"a": " x"}, "name": "f"}, {"name": "g", "arguments": {}}]'
    first, second = Call("", "f", '{"a": " x"}'), Call("", "g", "{}")
    for text, calls, expected in [
        ("", [first, second], (0, 0)),
        ("", [first], (1, 0)),
        ("", [first._replace(arguments='{"a": "x"}'), second], (0, 1)),
        (raw, [], (2, 0)),
    ]:
        assert compare(Turn(text, calls, 0, 0, 0), raw) == expected


def test_the_tools_stay_in_the_folder(tmp_path):
    (inside := tmp_path / "task").mkdir()
    (outside := tmp_path / "secret").write_text("kept")
    folder = Workspace(inside, {"a.txt": "text\n"})
    assert folder.call("run", {"command": "grep -n ex a.txt"}) == "1:text\n"
    for command in (
        "rm a.txt",
        "cat ../secret",
        f"cat {outside}",
        "grep -f../secret a",
        "python -c 1",
    ):
        assert folder.call("run", {"command": command}).startswith("Error: ")
    assert folder.call("write_file", {"path": "../secret", "text": ""}).startswith("Error: ")
    for line in ("print(open('../secret').read())", "open('b', 'w')", "import os; os.system('ls')"):
        folder.write_file("a.py", line)
        assert "is not allowed here" in folder.run("python a.py")
    assert (outside.read_text(), sorted(p.name for p in inside.iterdir())) == (
        "kept",
        ["a.py", "a.txt"],
    )
