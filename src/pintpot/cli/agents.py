"""How each coding agent is pointed at a server for one run, with no file written."""

import json
import tomllib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pintpot.server.page import clients
from pintpot.server.page.clients import KEY_VARIABLE, Endpoint

_CLAUDE_TOKEN = "ANTHROPIC_AUTH_TOKEN"


class Settings(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


class Agent(NamedTuple):
    package: str  # on npm
    settings: Callable[[Endpoint, str], Settings]  # given the server's key, which may be ""


def _claude(target: Endpoint, key: str) -> Settings:
    roles = ("DEFAULT_OPUS", "DEFAULT_SONNET", "DEFAULT_HAIKU")
    variables = {
        **clients.claude_variables(target),
        **{f"ANTHROPIC_{role}_MODEL": target.model for role in roles},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        # The user's own account is neither used nor sent to this server.
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
    }
    # The `env` of its settings files overrides the environment, and --settings overrides both.
    # A key stays out of that, since all users can read a command line.
    public = {name: x for name, x in variables.items() if not (key and name == _CLAUDE_TOKEN)}
    secret = {_CLAUDE_TOKEN: key} if key else {}
    return Settings(["--settings", json.dumps({"env": public})], variables | secret)


def _codex(target: Endpoint, key: str) -> Settings:
    pairs = _dotted(tomllib.loads(_text("Codex", target)))
    return Settings([word for pair in pairs for word in ("-c", pair)], {KEY_VARIABLE: key})


def _opencode(target: Endpoint, key: str) -> Settings:
    config = json.loads(_text("OpenCode", target))
    config["small_model"] = config["model"]  # or the chat's title may be asked of a cloud
    config["provider"]["pintpot"]["options"]["timeout"] = False
    return Settings([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config), KEY_VARIABLE: key})


def _text(client: str, target: Endpoint) -> str:
    return next(each.text for each in clients.setups(target) if each.client == client)


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={json.dumps(value, ensure_ascii=False)}"


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
