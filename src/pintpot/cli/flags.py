"""Every flag, in one table that parsing and help both read. Names are llama-server's."""

import argparse
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from pintpot.errors import SettingsError
from pintpot.settings import Settings

Group = Literal["model", "sampling", "server", "prompt"]

_ON, _OFF = ("1", "on", "true", "enabled"), ("0", "off", "false", "disabled")


@dataclass(frozen=True)
class Flag:
    group: Group
    key: str  # a field of Settings or Sampling, where there is one
    names: str
    read: Callable[[str], Any]  # raises ValueError; None leaves the choice to pintpot
    value: str | None  # what help calls the value; None for a switch, which reads "true"
    variable: str | None  # in the environment, after LLAMA_ARG_
    help: str


class _RangeError(ValueError):
    """Its message is what the flag does take."""


def _at_least(least: int, text: str) -> int:
    if int(text) < least:
        raise _RangeError(f"{least} or more")
    return int(text)


def _count(text: str) -> int | None:
    """llama-server takes 0 or -1 to mean "choose for me"."""
    return None if int(text) in (0, -1) else int(text)


def _limit(text: str) -> int | None:
    return None if int(text) in (-1, -2) else _at_least(0, text)


def _switch(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise ValueError(text)
    return text.lower() in _ON


def _on_off_auto(text: str) -> str:
    if text.lower() not in (*_ON, *_OFF, "auto", "-1"):
        raise _RangeError("on, off or auto")
    return text


def _device(text: str) -> str:
    return "cpu" if text == "none" else text.lower()


# fmt: off
FLAGS = (
    Flag("model", "model", "-m --model", str, "MODEL", "MODEL",
         "a GGUF file, a safetensors folder, owner/repo:QUANT, or demo"),
    Flag("model", "model", "-hf -hfr --hf-repo", str, "REPO", "HF_REPO",
         "owner/repo:QUANT, downloaded from the Hugging Face hub"),
    Flag("model", "ctx_size", "-c --ctx-size", _count, "N", "CTX_SIZE",
         "tokens that one request can use, from a shared pool (default, or 0: the model's)"),
    Flag("model", "threads", "-t --threads", _count, "N", "THREADS",
         "CPU threads (default: one for each physical core)"),
    Flag("model", "parallel", "-np --parallel", _count, "N", "N_PARALLEL",
         "requests that run at once (default: chosen to fit)"),
    Flag("model", "ubatch_size", "-ub --ubatch-size", int, "N", "UBATCH",
         "prompt tokens read in one step (default: chosen to fit)"),
    Flag("model", "batch_size", "-b --batch-size", lambda text: _at_least(1, text), "N", "BATCH",
         "an upper limit on -ub"),
    Flag("model", "cache_type_k", "-ctk --cache-type-k", str, "TYPE", "CACHE_TYPE_K",
         "how keys are stored: f16 or q8_0 (default: chosen to fit)"),
    Flag("model", "cache_type_v", "-ctv --cache-type-v", str, "TYPE", "CACHE_TYPE_V",
         "how values are stored: f16 or q8_0 (default: chosen to fit)"),
    Flag("model", "flash_attn", "-fa --flash-attn", _on_off_auto, "[on|off|auto]", "FLASH_ATTN",
         "accepted, and changes nothing: flash attention is always on"),
    Flag("model", "cache_ram", "-cram --cache-ram", _limit, "MIB", "CACHE_RAM",
         "recurrent state to keep for later requests (default, or -1: chosen to fit)"),
    Flag("model", "mmap", "--no-mmap", lambda text: not _switch(text), None, "NO_MMAP",
         "read the weights into memory instead of mapping the file"),
    Flag("model", "device", "-dev --device", _device, "DEVICE", "DEVICE",
         f"auto, cpu, or reference (numpy: slow, for checking) (default: {Settings.device})"),

    Flag("sampling", "temperature", "--temp --temperature", float, "X", None,
         "0 always takes the likeliest token"),
    Flag("sampling", "top_k", "--top-k", lambda text: max(int(text), 0), "N", "TOP_K",
         "keep the N likeliest tokens (0: all)"),
    Flag("sampling", "top_p", "--top-p", float, "X", None,
         "keep the likeliest tokens that add up to X (1: all)"),
    Flag("sampling", "min_p", "--min-p", float, "X", None,
         "keep tokens at least X times as likely as the best (0: all)"),
    Flag("sampling", "presence_penalty", "--presence-penalty", float, "X", None,
         "taken once from the logit of each recent token (0: off)"),
    Flag("sampling", "frequency_penalty", "--frequency-penalty", float, "X", None,
         "taken from a token's logit for each recent use (0: off)"),
    Flag("sampling", "repeat_penalty", "--repeat-penalty", float, "X", None,
         "scales down the logit of each recent token (1: off)"),
    Flag("sampling", "repeat_last_n", "--repeat-last-n", int, "N", None,
         "how many tokens count as recent (default: 64; -1: all)"),
    Flag("sampling", "seed", "-s --seed", int, "N", None,
         "makes sampling repeatable (default, or -1: random)"),

    Flag("server", "host", "--host", str, "ADDRESS", "HOST",
         "where to listen (default: 127.0.0.1, which only this machine can reach)"),
    Flag("server", "port", "--port", int, "PORT", "PORT",
         "(default: 8080; 0: any free one)"),
    Flag("server", "alias", "-a --alias", str, "NAME", "ALIAS",
         "the model's name in the API (default: the name in its file)"),
    Flag("server", "verbose", "-v --verbose", _switch, None, None,
         "log each prompt's length, and how much of it was reused"),

    Flag("prompt", "prompt", "-p --prompt", str, "TEXT", None,
         "what to ask (default: standard input if it is piped, else a chat)"),
    Flag("prompt", "n_predict", "-n --predict --n-predict", _limit, "N", "N_PREDICT",
         "the most tokens in an answer, reasoning included (default, or -1: no limit)"),
)
# fmt: on

_TITLES = {"sampling": "sampling (default: what the model's makers recommend)"}


class _Store(argparse.Action):
    """Reads a value as the table says, so that flags and variables fail with the same words."""

    def __call__(
        self, _: object, namespace: argparse.Namespace, text: Any, name: str | None = None
    ) -> None:
        flag = next(flag for flag in FLAGS if name in flag.names.split())
        setattr(namespace, self.dest, _read(flag, text if isinstance(text, str) else "true", name))


def add_flags(parser: argparse.ArgumentParser, groups: Collection[Group]) -> None:
    for group in groups:
        section = parser.add_argument_group(_TITLES.get(group, group))
        for flag in (flag for flag in FLAGS if flag.group == group):
            optional = flag.value is not None and flag.value.startswith("[")
            section.add_argument(
                *flag.names.split(),
                dest=flag.key,
                action=_Store,
                nargs=0 if flag.value is None else "?" if optional else None,
                default=argparse.SUPPRESS,
                metavar=flag.value and flag.value.strip("[]"),
                help=flag.help + (f" [LLAMA_ARG_{flag.variable}]" if flag.variable else ""),
            )


def fill_in(
    args: argparse.Namespace, groups: Collection[Group], environ: Mapping[str, str]
) -> None:
    """Give each key that no flag set its variable's value, or else None."""
    wanted = [flag for flag in FLAGS if flag.group in groups]
    for flag in wanted:
        name = f"LLAMA_ARG_{flag.variable}"
        if flag.variable and flag.key not in args and environ.get(name):
            setattr(args, flag.key, _read(flag, environ[name], name))
    for flag in wanted:
        vars(args).setdefault(flag.key, None)


def settings_from(args: argparse.Namespace) -> Settings:
    if not args.model:
        raise SettingsError("Name a model with -m. To try pintpot on a small one, use -m demo.")
    values = _given(args, [field.name for field in fields(Settings)])
    return Settings(**values)


def sampling_from(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, [flag.key for flag in FLAGS if flag.group == "sampling"])


def _given(args: argparse.Namespace, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key in keys and value is not None}


def _read(flag: Flag, text: str, source: str | None) -> Any:
    try:
        return flag.read(text)
    except _RangeError as error:
        raise SettingsError(f"{source} takes {error}, not '{text}'.") from None
    except ValueError:
        kind = {None: "true or false", "X": "a number"}.get(flag.value, "a whole number")
        raise SettingsError(f"{source} takes {kind}, not '{text}'.") from None
