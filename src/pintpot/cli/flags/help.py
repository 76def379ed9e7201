"""`--help` shows pintpot's own flags, and `--help-all` those of other servers too."""

import argparse
import textwrap
from collections.abc import Collection

from pintpot.migrate.flags.table import BY_KEY, DECLINED, FOREIGN
from pintpot.options.command_flags import OWN
from pintpot.options.flag import Flag, Group

EPILOG = (
    "Each flag has a variable: LLAMA_ARG_CTX_SIZE for --ctx-size, and so on. The flags of "
    "llama-server, ik_llama.cpp, the TurboQuant forks and vLLM are taken too: see --help-all."
)

_MAIN_FLAGS = [BY_KEY[key] for key in (
    "model", "ctx_size", "host", "port", "api_key", "prefer", "parallel", "vram", "slot_save_path",
    "reasoning",
)]  # fmt: skip

_TITLES: dict[Group, str] = {
    "model": "model",
    "server": "server",
    "prompt": "prompt",
    "fit": "fit (default: chosen for this machine; `pintpot plan` says why)",
    "placement": "placement (default: chosen for this machine)",
    "speculation": "speculation (it never changes an answer)",
    "images": "images",
    "rope": "past the model's own length (-c alone switches YaRN on)",
    "cache": "prompt cache",
    "chat": "chat",
    "sampling": "sampling (default: what the model's makers recommend)",
}


def describe(parser: argparse.ArgumentParser, groups: Collection[Group]) -> None:
    """argparse only lays these out: it cannot parse other servers' flags as they do."""
    main = [flag for flag in _MAIN_FLAGS if flag.group in groups]
    _add_section(parser, "the flags that matter most", main)
    rest = [flag for flag in OWN if flag.group in groups and flag not in main]
    for group, title in _TITLES.items():
        _add_section(parser, title, [flag for flag in rest if flag.group == group])


def describe_main_flags(parser: argparse.ArgumentParser) -> None:
    _add_section(parser, "the flags of serve that matter most (none is required)", _MAIN_FLAGS)


def _add_section(parser: argparse.ArgumentParser, title: str, flags: list[Flag]) -> None:
    section = parser.add_argument_group(title)  # an empty one is not shown
    for flag in flags:
        short = [name for name in flag.names.split() if not name.startswith("--")]
        label = ", ".join([*short[:1], flag.long_name]) + f" {flag.value or ''}"
        section.add_argument(
            label.strip(), action="store_true", default=argparse.SUPPRESS, help=flag.help
        )


def foreign_flags() -> str:
    lines = ["other servers' flags that are honoured:"]
    for flag in FOREIGN:
        ours = BY_KEY.get(flag.key, flag)
        meaning = f"  (as {ours.long_name})" if ours is not flag else ""
        lines.append(f"  {', '.join(flag.names.split())} {flag.value or ''}".rstrip() + meaning)
    for entry in sorted(DECLINED, key=lambda entry: entry.verdict):
        names = " ".join(filter(None, (entry.switches, entry.options, entry.lists)))
        lines += ["", f"{entry.verdict}: {entry.reason}"]
        lines += [f"  {line}" for line in textwrap.wrap(names, 98, break_on_hyphens=False)]
    return "\n".join(lines) + "\n"
