"""The text of a shell command, a compose file and a systemd unit. A user's words stay words."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

from pintpot.migrate.launch.records import UNSET

Lines = Sequence[Sequence[str]]
"""A command: its program, then each flag with its value."""

STOP_SECONDS = 35  # saving the prompt cache may take 30

_DOCKERFILE = """\
FROM python:3.12
COPY pyproject.toml README.md LICENSE /pintpot/
COPY native /pintpot/native
COPY src /pintpot/src
RUN pip install --no-cache-dir "/pintpot{extra}"\
"""


def shell_command(lines: Lines, environ: Mapping[str, str]) -> str:
    """On one line, which has no backslash to lose."""
    variables = "".join(f"{name}={_quoted(value)} " for name, value in environ.items())
    return variables + " ".join(_quoted(word) for line in lines for word in line) + "\n"


def _quoted(word: str) -> str:
    """The shell fills in a variable that an imported file left unset, and nothing else."""
    pieces = UNSET.split(word)
    pieces[::2] = [shlex.quote(text) if text else "" for text in pieces[::2]]
    pieces[1::2] = [f'"${{{name}}}"' for name in pieces[1::2]]
    return "".join(pieces) or "''"


def compose_file(
    lines: Lines,
    environ: Mapping[str, str],
    ports: str,
    mounts: Mapping[str, bool],
    gpu: bool,
    mlock: bool,
) -> str:
    """Each of `mounts` has the same path inside, and is true if the server writes there."""

    def quoted(text: str) -> str:
        escaped = json.dumps(text.replace("$", "$$"), ensure_ascii=False)
        return re.sub(
            r"[^ -~]",
            lambda odd: f"\\u{ord(odd[0]):04x}" if odd[0] <= "\uffff" else odd[0],
            escaped,
        )

    def listed(words: Sequence[str]) -> str:
        return ", ".join(map(quoted, words))

    program, *flags = lines
    text = [
        "# PINTPOT_SOURCE is the folder of pintpot's source, if this file is not in it.",
        "services:",
        "  pintpot:",
        "    build:",
        "      context: ${PINTPOT_SOURCE:-.}",
        "      dockerfile_inline: |",
        *(f"        {x}" for x in _DOCKERFILE.format(extra="[gpu]" if gpu else "").split("\n")),
        "    command: [",
        f"      {listed(program)},",
        *(f"      {listed(words)}," for words in flags),
        "    ]",
        f"    ports: [{quoted(ports)}]",
        "    restart: unless-stopped",
        f"    stop_grace_period: {STOP_SECONDS}s",
        "    volumes:",
        "      - cache:/root/.cache",
    ]
    for path, writes in mounts.items():
        only = "" if writes else ", read_only: true"
        text.append(f"      - {{type: bind, source: {quoted(path)}, target: {quoted(path)}{only}}}")
    if environ:
        text += ["    environment:", *(f"      {k}: {quoted(v)}" for k, v in environ.items())]
    if mlock:
        text.append("    ulimits: {memlock: -1}")
    if gpu:
        text += [
            "    deploy:",
            "      resources:",
            "        reservations:",
            "          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]",
        ]
    return "\n".join([*text, "volumes:", "  cache:"]) + "\n"


def systemd_unit(lines: Lines, environ: Mapping[str, str], user: str, mlock: bool) -> str:
    def quoted(text: str) -> str:
        if re.fullmatch(r"[\w@+=:,./-]+", text, re.ASCII):
            return text
        escaped = re.sub(r'["\\]', r"\\\g<0>", text.replace("%", "%%"))
        odd = r"[\x00-\x1f\x7f-\xbf\u2000-\u206f\u3000\ufeff]"  # unseen, or taken for another
        return '"' + re.sub(odd, lambda found: f"\\u{ord(found[0]):04x}", escaped) + '"'

    command = (" ".join(quoted(word.replace("$", "$$")) for word in words) for words in lines)
    text = [
        "# Save as /etc/systemd/system/pintpot.service, then: systemctl enable --now pintpot",
        "[Unit]",
        "Description=pintpot model server",
        "Wants=network-online.target",
        "After=network-online.target",
        "",
        "[Service]",
        f"User={user}",
        *(f"Environment={quoted(f'{name}={value}')}" for name, value in environ.items()),
        "ExecStart=" + " \\\n    ".join(command),
        "Restart=on-failure",
        "RestartSec=5",
        f"TimeoutStopSec={STOP_SECONDS}",
        *(["LimitMEMLOCK=infinity"] if mlock else []),
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(text) + "\n"
