"""What the scripted model says to a real client. All but the edit are for Claude Code."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pintpot.server.serving import KEEP_ALIVE_SECONDS
from tests.clients.agents import CLAUDE, Agent
from tests.support.scripted import call_text

ANSWER = "It now greets the world."
ASIDE = "Said in a side job"
SAFE, UNSAFE = "safe.txt", "unsafe.txt"
LONG_WAIT_SECONDS = 660  # Claude Code's patience is 600, and cannot be set lower


@dataclass(frozen=True)
class Scene:
    command: str  # for sh, with the task in $1
    calls: Sequence[str] = ()
    wait_seconds: float = 0  # before each turn
    keep_alive_seconds: float = 0.05

    def reply(self, prompt: str) -> str:
        """Each turn thinks and makes the next call. Later turns answer."""
        thinking = prompt.endswith("<think>\n")
        if not is_turn(prompt):
            return "A side job.\n</think>\n\n" * thinking + _aside(prompt)
        time.sleep(self.wait_seconds)
        turn = prompt.count("<|im_start|>assistant") - 1
        said = self.calls[turn] if turn < len(self.calls) else ANSWER
        return f"Thought {turn}.\n</think>\n\n" * thinking + said


def is_turn(prompt: str) -> bool:
    """A side job, such as the title, has no tools."""
    return '"parameters"' in prompt


def _aside(prompt: str) -> str:
    if "<severity>" in prompt:  # auto mode asks for a grade, and blocks from 50
        return f"<severity>{95 if UNSAFE in prompt else 5}</severity>"
    return ASIDE


def _commands() -> list[str]:
    """No rule allows these, so auto mode has to ask the model."""
    return [
        call_text("Bash", command=f"""awk 'BEGIN {{ print 1 > "{name}" }}'""")
        for name in (SAFE, UNSAFE)
    ]


_SEARCH = [
    call_text("ToolSearch", query="select:WebSearch", max_results=1),
    call_text("WebSearch", query="how to greet the world"),
]
_RENAMED = f"{CLAUDE} --model another"

SCENES: dict[str, Callable[[Agent, Path], Scene]] = {
    "edit": lambda agent, file: Scene(agent.command, agent.calls(file)),
    "commands": lambda agent, _: Scene(agent.command, _commands()),
    "search": lambda agent, _: Scene(agent.command, _SEARCH),
    "continue": lambda *_: Scene(f'{_RENAMED} "$1" > /dev/null && {_RENAMED} --continue More'),
    "wait": lambda agent, _: Scene(agent.command, (), LONG_WAIT_SECONDS, KEEP_ALIVE_SECONDS),
}
