"""The settings that connect each client to this server."""

import json
import shlex
from dataclasses import dataclass

KEY_VARIABLE = "PINTPOT_API_KEY"

_MOST_OUTPUT = 32_000  # what OpenCode and Claude Code ask for by default
_DAY_MS = 86_400_000


@dataclass(frozen=True)
class Endpoint:
    """The server, as a client must be told of it."""

    address: str  # with no /v1
    model: str
    context: int
    needs_key: bool
    has_vision: bool = False

    @property
    def output(self) -> int:
        """Clients hold this much of the context back for the answer."""
        return min(_MOST_OUTPUT, self.context // 4)


@dataclass(frozen=True)
class Setup:
    """Either `text` to paste whole, or `fields` of a form to fill in."""

    client: str
    where: str
    text: str = ""
    fields: tuple[tuple[str, str], ...] = ()
    note: str = ""


def setups(target: Endpoint) -> list[Setup]:
    return [write(target) for write in (_opencode, _codex, _claude_code, _cline, _open_webui)]


def _opencode(target: Endpoint) -> Setup:
    options = {"baseURL": f"{target.address}/v1"}
    if target.needs_key:
        options["apiKey"] = f"{{env:{KEY_VARIABLE}}}"
    model = {
        "reasoning": True,
        "interleaved": {"field": "reasoning_content"},  # sends reasoning back, so the cache hits
        "limit": {"context": target.context, "output": target.output},
    }
    if target.has_vision:  # or it leaves images out
        model["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": options,
        "models": {target.model: model},
    }
    config = {"model": f"pintpot/{target.model}", "provider": {"pintpot": provider}}
    where = "Save as opencode.json in your project, or merge into ~/.config/opencode/opencode.json."
    return Setup("OpenCode", where, json.dumps(config, indent=2), note=_key_note(target))


def _codex(target: Endpoint) -> Setup:
    lines = [
        f"model = {_toml(target.model)}",
        'model_provider = "pintpot"',
        f"model_context_window = {target.context}",
        'web_search = "disabled"',
        "",
        "[model_providers.pintpot]",
        'name = "pintpot"',
        f"base_url = {_toml(target.address + '/v1')}",
        'wire_api = "responses"',
        *([f'env_key = "{KEY_VARIABLE}"'] if target.needs_key else []),
    ]
    where = "Add to ~/.codex/config.toml. The first four lines go above any [table]."
    return Setup("Codex", where, "\n".join(lines), note=_key_note(target))


def claude_variables(target: Endpoint) -> dict[str, str]:
    """For a server with no key."""
    variables = {
        "ANTHROPIC_BASE_URL": target.address,
        "ANTHROPIC_AUTH_TOKEN": "none",  # with no token at all, it asks you to log in
        "ANTHROPIC_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": target.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": target.output,
        # Auto mode then asks the model about each action. Only Anthropic has the other check.
        "CLAUDE_CODE_AUTO_MODE_SERVER": 0,
        # After a broken stream it asks without one, and either timer would end that in 5 minutes.
        "API_TIMEOUT_MS": _DAY_MS,
        "API_FORCE_IDLE_TIMEOUT": 0,
    }
    return {name: str(value) for name, value in variables.items()}


def _claude_code(target: Endpoint) -> Setup:
    variables = {name: shlex.quote(value) for name, value in claude_variables(target).items()}
    if target.needs_key:
        variables["ANTHROPIC_AUTH_TOKEN"] = f'"${KEY_VARIABLE}"'
    text = "\n".join(f"export {name}={value}" for name, value in variables.items())
    note = "In auto mode this model judges which actions are safe. To be asked, press Shift+Tab."
    where = "Run in your shell, then run claude."
    return Setup("Claude Code", where, text, note=f"{_key_note(target)} {note}".strip())


def _cline(target: Endpoint) -> Setup:
    fields = (
        ("API Provider", "OpenAI Compatible"),
        ("Base URL", f"{target.address}/v1"),
        *_key_field("API Key", target),
        ("Model ID", target.model),
        ("Context Window Size", str(target.context)),
        ("Max Output Tokens", str(target.output)),
    )
    note = (
        f"Under Model Configuration, turn Supports Images {'on' if target.has_vision else 'off'}."
    )
    note += _own_key_note(target)
    return Setup("Cline", "In Cline's settings, under API Configuration.", fields=fields, note=note)


def _open_webui(target: Endpoint) -> Setup:
    fields = (("URL", f"{target.address}/v1"), *_key_field("Key", target), ("Model", target.model))
    where = "In Admin Settings, under Connections, add an OpenAI connection."
    note = (
        "In Docker, localhost is the container: write host.docker.internal in its place, and on "
        "Linux start pintpot with --host 0.0.0.0 and a key."
    )
    return Setup("Open WebUI", where, fields=fields, note=note + _own_key_note(target))


def _key_field(label: str, target: Endpoint) -> tuple[tuple[str, str], ...]:
    """These forms want some key. A real one is never shown."""
    return () if target.needs_key else ((label, "none"),)


def _own_key_note(target: Endpoint) -> str:
    return " Put this server's key in the key field." if target.needs_key else ""


def _key_note(target: Endpoint) -> str:
    return f"First set {KEY_VARIABLE} to this server's key." if target.needs_key else ""


def _toml(text: str) -> str:
    """JSON's escapes are TOML's, except for surrogate pairs and DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
