"""The agent: it asks the model, runs its calls, and asks again until it answers.

A server that leaves a call in the text would end the task there, and so seem quick. So the agent
finds such calls itself and goes on, and both servers do the whole work.
"""

import json
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.agents.dialects import FAILURES, MAX_TOKENS, Call, Dialect, Turn
from benchmarks.agents.raw_calls import written_calls
from benchmarks.agents.tasks import Task
from benchmarks.agents.workspace import Workspace

MAX_TURNS = 6


@dataclass
class Run:
    task: Task
    turns: list[Turn] = field(default_factory=list)
    results: list[list[tuple[Call, str]]] = field(default_factory=list)  # of each turn's calls
    seconds: float = 0  # of waiting for the server
    error: str = ""
    solved: bool = False
    helped: bool = False  # whether the agent had to find a call in the text

    @property
    def tokens_read_again(self) -> int:
        """Of those that the server had read or written in the turn before."""
        again = 0
        for earlier, later in zip(self.turns, self.turns[1:], strict=False):
            held = earlier.prompt_tokens + earlier.generated_tokens - 1  # not the end token
            again += max(min(held, later.prompt_tokens) - later.cached_tokens, 0)
        return again


def arguments_of(call: Call) -> Any:
    with suppress(ValueError):
        return json.loads(call.arguments)
    return None


def _left_in(text: str) -> list[Call]:
    found = enumerate(written_calls(text))
    return [Call(f"left_{n}", str(name), json.dumps(arguments)) for n, (name, arguments) in found]


def run_task(task: Task, dialect: Dialect) -> Run:
    run = Run(task)
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder), task.files)
        while len(run.turns) < MAX_TURNS:
            began = time.perf_counter()
            try:
                run.turns.append(turn := dialect.ask())
            except (*FAILURES, ValueError) as error:
                run.error = str(error)
                break
            finally:
                run.seconds += time.perf_counter() - began
            calls = turn.calls or _left_in(turn.text)
            if not calls or turn.generated_tokens >= MAX_TOKENS:
                break
            run.helped |= not turn.calls
            results = [(call, workspace.call(call.name, arguments_of(call))) for call in calls]
            run.results.append(results)
            dialect.add_results(results)
        run.solved = task.check(workspace, run.turns[-1].text if run.turns else "")
    return run
