"""`pintpot import`: another server's launch file in, pintpot's command out."""

import argparse
import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pintpot.cli.streams import notice, output, read_text
from pintpot.errors import SettingsError
from pintpot.migrate.advice import WHOLE_CONTEXT, review
from pintpot.migrate.flags.table import TABLE
from pintpot.migrate.flags.writing import flags_for
from pintpot.migrate.launch import MAX_BYTES, Launch, find_launches, shell_command
from pintpot.migrate.unset_variables import GPUS, kept_in_names, spelt
from pintpot.options import Options, values
from pintpot.options.flags import SERVE_GROUPS
from pintpot.options.reading import ParsedFlags, flag_name, shown

MAX_NOTES = 100

_OUR_MODEL = re.compile(r"(?i)qwen.?3[._]?[56]")
_COMPUTED = re.compile(r"\$\(|`.*`|^\(.*\)|\{\{")  # by a shell, PowerShell or a template
_UNIFIED = re.compile(r"(?i)(\W*|llama_arg_)(?P<no>no.)?(kvu|kv.unified)")


@dataclass(frozen=True)
class Imported:
    settings: dict[str, Any]  # what the file sets, as written
    conflicts: list[str]
    notes: list[str]
    command: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "FILE is a shell script, docker run, compose, .bat, PowerShell, systemd, models.ini, "
        f"llama-swap or a forum post, of up to {MAX_BYTES // 1024} KiB. Nothing in it is run."
    )
    option = parser.add_argument
    option("file", nargs="?", default="-", metavar="FILE", help="(default: standard input)")
    option("--pick", metavar="NAME", help="the service, preset or line, if there are several")
    option("--json", action="store_true", help="print settings, conflicts and notes as JSON")


def run(_: Options, args: argparse.Namespace) -> int:
    if args.file == "-" and sys.stdin.isatty():
        notice("Paste the command, then press Ctrl-D.")
    text = read_text(args.file, MAX_BYTES)
    try:
        imported = import_text(text, args.file, args.pick)
    except SettingsError as error:
        name = "standard input" if args.file == "-" else args.file
        raise SettingsError(f"Cannot import {name}. {_printable(str(error))}") from None
    if args.json:
        output(json.dumps(vars(imported), indent=2) + "\n")
    else:  # as comments, so that the whole is a script
        notes = "".join(f"# {_printable(note)}\n" for note in imported.notes)
        output(imported.command + ("\n" + notes if notes else ""))
    return 0


def import_text(text: str, file_name: str = "", pick: str | None = None) -> Imported:
    launches = find_launches(text, file_name, _is_known)
    if not launches:
        raise SettingsError(
            "It holds no command that starts llama-server, vLLM or pintpot, nor their flags."
        )
    launch = _choose(launches, pick)
    others = ", ".join(other.name for other in launches if other is not launch)
    with suppress(SettingsError):  # marks are longer than nothing, and so may pass a limit
        marked = find_launches(text, file_name, _is_known, marks_unset=True)
        launch = kept_in_names(launch, next((x for x in marked if x.name == launch.name), launch))
    reading = _read(launch)
    _refuse_computed_key(reading)
    is_divided = _divides_context(launch, reading) and not _as_one_request(reading)
    notes = list(launch.notes)
    if others and pick is None:
        notes.insert(0, f"This is {launch.name}. --pick chooses another: {others}.")
    notes += [f"{error} It is left out." for error in reading.errors]
    notes += [
        f"{problem} It is kept, so that this is not missed." for problem, _ in reading.refused
    ]
    for name in reading.unknown[:MAX_NOTES]:
        notes.append(f"{shown(name)} is unknown, and is left out.{TABLE.suggestion(name)}")
    if reading.loose:
        notes.append(f"{shown(' '.join(reading.loose))} belongs to no flag, and is left out.")
    notes = list(dict.fromkeys(notes + reading.notes + review(reading.values, launch, is_divided)))
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES:] = [f"{len(notes) - MAX_NOTES} more notes are not shown."]
    gpus = {k: v for k, v in launch.environ.items() if k == GPUS and spelt(v).isprintable()}
    flags = [*flags_for(reading.values), *(words for _, words in reading.refused)]
    command = shell_command([["pintpot", "serve"], *flags], gpus)
    settings = {key: spelt(x) if isinstance(x, str) else x for key, x in reading.values.items()}
    return Imported(settings, reading.conflicts, list(map(spelt, notes)), command)


def _is_known(word: str) -> bool:
    return TABLE.by_name(flag_name(word)) is not None


def _choose(launches: list[Launch], pick: str | None) -> Launch:
    """Unless told, the first that runs the model pintpot is for, or else any model."""

    def rank(launch: Launch) -> tuple[bool, bool]:
        given = " ".join([*launch.words, *map(" ".join, [*launch.keys, *launch.environ.items()])])
        has_model = re.search(r"(?i)\.gguf|(^| )-?-?(m|hf|model)\b", given)
        return not _OUR_MODEL.search(f"{launch.name} {given}"), not has_model

    if pick is None:
        return min(launches, key=rank)
    for launch in launches:
        if launch.name in (pick, f"line {pick}"):
            return launch
    names = ", ".join(launch.name for launch in launches)
    raise SettingsError(f"It has no {shown(pick)}. --pick takes one of: {names}.")


def _read(launch: Launch) -> ParsedFlags:
    reading, variables, defaults = (ParsedFlags(TABLE, SERVE_GROUPS) for _ in range(3))
    reading.read_words(launch.words)
    reading.read_keys(launch.keys)
    if launch.server != "llama.cpp" and reading.loose and "model" not in reading.values:
        reading.values = {"model": reading.loose[0], **reading.values}
        reading.sources["model"] = reading.loose.pop(0)
    variables.read_variables(launch.environ)
    defaults.read_keys(launch.defaults)
    reading.cover(variables, say=True)
    reading.cover(defaults, say=False)
    return reading


def _refuse_computed_key(reading: ParsedFlags) -> None:
    """As it is written, `$(cat key.txt)` would itself be the key, which anyone could guess."""
    if _COMPUTED.search(reading.values.get("api_key", "")):
        del reading.values["api_key"]
        problem = "--api-key is empty, because import cannot work the key out. Fill it in."
        reading.refused.append((problem, ["--api-key", ""]))


def _divides_context(launch: Launch, reading: ParsedFlags) -> bool:
    """Whether its context is for all requests together, as llama-server's -c is by default."""
    given = [*launch.defaults, *launch.environ.items(), *launch.keys]
    given += [(word, "on") for word in launch.words]
    switches = [(found, text) for name, text in given if (found := _UNIFIED.fullmatch(name))]
    shares = any(bool(found["no"]) == (text.lower() in values.OFF) for found, text in switches[-1:])
    is_for_one = re.search(r"(?i)max.model.len|per.slot", reading.sources.get("ctx_size", ""))
    return launch.server == "llama.cpp" and not (shares or is_for_one)


def _as_one_request(reading: ParsedFlags) -> bool:
    """llama-server divides -c among its slots. Whole, it could switch YaRN on for no reason.

    True if it had to be changed.
    """
    context, parallel = reading.values.get("ctx_size", 0), reading.values.get("parallel", 1)
    if parallel < 2 or context <= WHOLE_CONTEXT:
        return False
    reading.values["ctx_size"] = max(each := context // parallel, WHOLE_CONTEXT)
    reading.note(
        f"--ctx-size {context} gave each of {parallel} requests {each:,} tokens. pintpot's is "
        f"what one request can use, so it becomes {reading.values['ctx_size']}."
    )
    return True


def _printable(text: str) -> str:
    """A file's text must not end a comment, or drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
