"""In the namespace: a trained model, and one real client that is asked what a file holds.

    python -m tests.clients.run_trained CLIENT FOLDER MODEL

A client runs whatever the model calls, so only calls that read inside the folder reach it.
"""

import json
import re
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx

from benchmarks.agents.workspace import Workspace
from pintpot.chat import ToolCall
from pintpot.chat.calls import whole_calls
from pintpot.options import Options
from pintpot.runtime import Piece, Runtime, start
from tests.clients.agents import AGENTS
from tests.clients.namespace import start_loopback
from tests.clients.run_task import run_client
from tests.support.scripted import serving

CODE_WORD = "kestrel"
MOST_TOKENS, MOST_TURNS = 200, 8

# Left to choose, a model this small picks tools and optional arguments that its client refuses.
_ASKED = {
    "OpenCode": 'read with filePath "{}"',
    "Codex": 'exec_command with cmd "cat {}"',
    "Claude Code": 'Read with file_path "{}"',
}
# Claude Code lists its skills after the task, and such a model answers that list instead.
_FLAGS = {"Claude Code": "--disable-slash-commands --tools Read --thinking disabled"}
_COMMANDS = {"bash": "command", "Bash": "command", "exec_command": "cmd"}
_READS = {"read": "filePath", "Read": "file_path"}


def is_allowed(call: ToolCall, workspace: Workspace) -> bool:
    given = call.arguments
    try:
        if call.name in _READS:
            return bool(workspace.allowed(f"cat {given[_READS[call.name]]}"))
        command = given[_COMMANDS[call.name]]
        workspace.allowed(f"ls {given.get('workdir') or '.'}")
        plain = re.fullmatch(r"[\w ./-]+", command) and not given.get("shell")
        return bool(plain) and workspace.allowed(command)[0] != "python"
    except (KeyError, TypeError, ValueError):
        return False


def guard(runtime: Runtime, workspace: Workspace, turns: list[dict[str, object]]) -> None:
    """Holds each answer back until it is whole, and takes its calls out unless all are allowed."""
    submit = runtime.submit

    def guarded(job, listener):
        events = []

        def hear(text, last):
            events.extend(text)
            if not last:
                return
            *pieces, done = events
            calls = whole_calls(call for piece in pieces for call in piece.calls)
            allowed = len(turns) < MOST_TURNS and all(is_allowed(c, workspace) for c in calls)
            finish = done.finish
            counts = finish.prompt_tokens, finish.cached_tokens, round(finish.prompt_seconds)
            turns.append({"prompt, reused, seconds": counts, "calls": str(calls), "ran": allowed})
            if not allowed or (done.reason == "length" and any(each.calls for each in pieces)):
                pieces, done = [Piece("Stopped by the test.", "", None)], replace(done, calls=0)
            # The client set no such limit, and would take it for a full context.
            done = replace(done, finish=replace(finish, reason="stop"))
            listener([*pieces, done], True)

        request = replace(job.request, max_tokens=MOST_TOKENS)
        parser_config = replace(
            job.parser_config, one_call=True
        )  # or the model may go on to invent the result
        return submit(replace(job, request=request, parser_config=parser_config), hear)

    runtime.submit = guarded


def main(client: str, folder: Path, model: str) -> None:
    start_loopback()
    (project := folder / "project").mkdir()
    workspace = Workspace(project, {"notes.txt": f"The code word is {CODE_WORD}.\n"})
    call = _ASKED[client].format(project / "notes.txt")
    task = f"Call the tool {call} and no other argument. Then tell me the file's code word."
    runtime = start(Options.of(model, ctx_size=49_152, reasoning="off"), {"temperature": 0})
    guard(runtime, workspace, turns := [])
    with closing(runtime), serving(runtime, keep_alive_seconds=5) as url:
        offered = httpx.post(f"{url}/page/clients", json={"address": url}, trust_env=False).json()
        (settings,) = (setup["text"] for setup in offered if setup["client"] == client)
        agent = AGENTS[client]
        result = run_client(
            agent, f"{agent.command} {_FLAGS.get(client, '')}", settings, folder, None, task
        )
    (folder / "result.json").write_text(json.dumps(result | {"turns": turns}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
