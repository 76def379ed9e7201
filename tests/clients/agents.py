"""How each client takes the page's settings and a task, and the calls that do the task in it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support.scripted import call_text

TASK = "Make greet.py greet the world."
BEFORE = 'def greet():\n    return "Helo"\n'
OLD_LINE = '    return "Helo"'
# What other servers' parsers alter: indentation, backslashes, entities, tags and non-ASCII.
NEW_LINE = r'    return "Hello, <wörld> &amp; all\n"'
AFTER = BEFORE.replace(OLD_LINE, NEW_LINE)
# In a terminal it starts in auto mode. With --print it has to be told.
CLAUDE = ". ~/settings.sh && claude --permission-mode auto --print"

_ELSEWHERE = "http://127.0.0.1:9"  # nothing listens there, in a new namespace
OWN_SETTINGS = {
    "claude": (
        ".claude/settings.json",
        json.dumps({"env": {"ANTHROPIC_BASE_URL": _ELSEWHERE, "ANTHROPIC_MODEL": "own"}}),
    ),
    "codex": (
        ".codex/config.toml",
        'model = "own"\nmodel_provider = "own"\n'
        f'[model_providers.own]\nname = "own"\nbase_url = "{_ELSEWHERE}"\n',
    ),
    "opencode": (
        ".config/opencode/opencode.json",
        json.dumps({"$schema": "https://opencode.ai/config.json", "model": "own/own"}),
    ),
}


@dataclass(frozen=True)
class Agent:
    program: str
    settings_file: str  # under the home folder
    command: str  # for sh, with the task in $1
    quiet: dict[str, str]  # variables that turn updates and telemetry off
    calls: Callable[[Path], list[str]]  # read the file, then edit it


def _opencode_calls(file: Path) -> list[str]:
    return [
        call_text("read", filePath=str(file), limit=20),  # it refuses "20"
        call_text("edit", filePath=str(file), oldString=OLD_LINE, newString=NEW_LINE),
    ]


def _codex_calls(file: Path) -> list[str]:
    change = f"*** Update File: {file.name}\n@@\n-{OLD_LINE}\n+{NEW_LINE}"
    patch = f"apply_patch <<'END'\n*** Begin Patch\n{change}\n*** End Patch\nEND"
    return [
        call_text("exec_command", cmd=f"cat {shlex.quote(file.name)}", login=False),
        call_text("exec_command", cmd=patch, login=False),
    ]


def _claude_code_calls(file: Path) -> list[str]:
    return [
        call_text("Read", file_path=str(file), limit=20),
        call_text("Edit", file_path=str(file), old_string=OLD_LINE, new_string=NEW_LINE),
    ]


AGENTS = {
    "OpenCode": Agent(
        "opencode",
        ".config/opencode/opencode.json",
        'opencode run "$1"',
        {
            f"OPENCODE_DISABLE_{what}": "1"
            for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
        }
        | {"npm_config_offline": "true"},
        _opencode_calls,
    ),
    "Codex": Agent(
        "codex",
        ".codex/config.toml",
        "codex exec --skip-git-repo-check --sandbox workspace-write"
        " -c check_for_update_on_startup=false -c analytics.enabled=false"
        ' -c feedback.enabled=false -c features.plugins=false "$1"',
        {},
        _codex_calls,
    ),
    "Claude Code": Agent(
        "claude",
        "settings.sh",
        f'{CLAUDE} "$1"',
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
        _claude_code_calls,
    ),
}
