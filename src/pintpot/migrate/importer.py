"""Turns a launch file into pintpot's command, with notes on what changed."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pintpot.errors import SettingsError
from pintpot.migrate.advice import FULL_CONTEXT, review
from pintpot.migrate.command_line import flags_for, shell_command
from pintpot.migrate.flags.adapt import PATHS
from pintpot.migrate.flags.table import TABLE
from pintpot.migrate.launch import find_launches
from pintpot.migrate.launch.command import UNSET, UNSET_NOTE, Command
from pintpot.options import values
from pintpot.options.command_flags import SERVE_GROUPS
from pintpot.options.flag import Flag
from pintpot.options.lookup import is_flag
from pintpot.options.parser import FlagProblem, ParsedFlags, shorten

MAX_NOTES = 100

_GPUS = "CUDA_VISIBLE_DEVICES"
_OUR_MODEL = re.compile(r"(?i)qwen.?3[._]?[56]")
_COMPUTED = re.compile(r"\$\(|`.*`|^\(.*\)|\{\{")  # by a shell, PowerShell or a template
_KV_UNIFIED = re.compile(r"(?i)(\W*|llama_arg_)(?P<no>no.)?(kvu|kv.unified)")
_AS_SHELL = str.maketrans({"\ue000": "${", "\ue001": "}"})  # the two ends of UNSET


@dataclass(frozen=True)
class ImportResult:
    settings: dict[str, Any]  # what the file sets, as written
    conflicts: list[str]
    notes: list[str]
    command: str


def import_text(text: str, file_name: str = "", pick: str | None = None) -> ImportResult:
    launches = find_launches(text, file_name)
    launch = _choose(launches, pick)
    _resolve_unset(launch)
    flags = _parse(launch)
    is_divided = _divides_context(launch, flags) and not _shrink_context(flags)

    others = ", ".join(other.name for other in launches if other is not launch and pick is None)
    notes = [f"This is {launch.name}. --pick chooses another: {others}."] if others else []
    notes += launch.notes
    kept = [problem for problem in flags.problems if problem.kept]
    notes += [f"{x.message} It is left out." for x in flags.problems if not x.kept]
    notes += [f"{x.message} It is kept, so that this is not missed." for x in kept]
    for name in flags.unknown[:MAX_NOTES]:
        notes.append(f"{shorten(name)!r} is unknown, and is left out.{TABLE.suggestion(name)}")
    if flags.positional:
        extra = shorten(" ".join(flags.positional))
        notes.append(f"{extra!r} belongs to no flag, and is left out.")
    notes = list(dict.fromkeys(notes + flags.notes + review(flags.values, launch, is_divided)))
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES:] = [f"{len(notes) - MAX_NOTES} more notes are not shown."]

    gpus = {k: x for k, x in launch.environ.items() if k == _GPUS and _shown(x).isprintable()}
    lines = [["pintpot", "serve"], *flags_for(flags.values), *(x.kept for x in kept)]
    settings = {key: _shown(x) if isinstance(x, str) else x for key, x in flags.values.items()}
    notes = [_shown(note) for note in notes]
    return ImportResult(settings, flags.conflicts, notes, shell_command(lines, gpus))


def _shown(text: str) -> str:
    return text.translate(_AS_SHELL)


def _choose(launches: list[Command], pick: str | None) -> Command:
    """Unless told, the first that runs the model pintpot is for, or else any model."""

    def rank(launch: Command) -> tuple[bool, bool]:
        given = " ".join([*launch.words, *map(" ".join, [*launch.keys, *launch.environ.items()])])
        has_model = re.search(r"(?i)\.gguf|(^| )-?-?(m|hf|model)\b", given)
        return not _OUR_MODEL.search(f"{launch.name} {given}"), not has_model

    if not launches:
        problem = "It holds no command that starts llama-server, vLLM or pintpot, nor their flags."
        raise SettingsError(problem)
    if pick is None:
        return min(launches, key=rank)
    for launch in launches:
        if launch.name in (pick, f"line {pick}"):
            return launch
    names = ", ".join(launch.name for launch in launches)
    raise SettingsError(f"It has no {shorten(pick)!r}. --pick takes one of: {names}.")


def _resolve_unset(launch: Command) -> None:
    """A variable that the file does not set stays in a name or a path, and elsewhere is empty.

    `$DIR/model.gguf` must not become a file at the root, but `$EXTRA_ARGS` is likely optional.
    """
    words: list[str] = []
    for word, following in pairwise([*launch.words, "--end"]):
        flag = TABLE.by_name(word.partition("=")[0] if is_flag(word) else "".join(words[-1:]))
        is_value = flag and flag.arity == "one" and not is_flag(following)  # so take no other word
        if _takes_a_name(flag) or (not words and _starts_with_model(launch)):
            words.append(word)
        elif (rest := UNSET.sub("", word)) or not word or is_value:
            words.append(rest)
    launch.words = words
    for name, text in launch.environ.items():
        if name != _GPUS and not _takes_a_name(TABLE.by_variable(name)):  # empty hides every GPU
            launch.environ[name] = UNSET.sub("", text)
    kept = dict.fromkeys(UNSET.findall(" ".join([*words, *launch.environ.values()])))
    launch.notes = [note for note in launch.notes if note.removesuffix(UNSET_NOTE) not in kept]
    launch.notes += [f"${name} is not set in the file, so the command keeps it." for name in kept]


def _takes_a_name(flag: Flag | None) -> bool:
    return flag is not None and (flag.read in (values.text, values.required) or flag.key in PATHS)


def _starts_with_model(launch: Command) -> bool:
    """As `vllm serve $MODEL` does, and `vllm serve $OPTIONS model` does not."""
    first, *rest = launch.words
    following = next(filter(None, (UNSET.sub("", word) for word in rest)), None)
    has_flag = is_flag(first) or bool({"-m", "--model"} & {*rest})
    return launch.server != "llama.cpp" and not has_flag and (not following or is_flag(following))


def _parse(launch: Command) -> ParsedFlags:
    flags, variables, defaults = (ParsedFlags(TABLE, SERVE_GROUPS) for _ in range(3))
    flags.read_words(launch.words, own={})
    flags.read_keys(launch.keys)
    if launch.server != "llama.cpp" and flags.positional and "model" not in flags.values:
        flags.put("model", flags.positional[0], flags.positional.pop(0))
    variables.read_variables(launch.environ)
    defaults.read_keys(launch.defaults)
    flags.fall_back_on(variables, note_overrides=True)
    flags.fall_back_on(defaults, note_overrides=False)
    if _COMPUTED.search(flags.values.get("api_key", "")):
        del flags.values["api_key"]  # or `$(cat key.txt)` would be the key, which anyone can guess
        message = "--api-key is empty, because import cannot work the key out. Fill it in."
        flags.problems.append(FlagProblem("api_key", message, ["--api-key", ""]))
    return flags


def _divides_context(launch: Command, flags: ParsedFlags) -> bool:
    """Whether its context is for all requests together, as llama-server's -c is by default."""
    given = [*launch.defaults, *launch.environ.items(), *launch.keys]
    given += [(word, "on") for word in launch.words]
    switches = [(found, text) for name, text in given if (found := _KV_UNIFIED.fullmatch(name))]
    shares = any(bool(found["no"]) == (text.lower() in values.OFF) for found, text in switches[-1:])
    is_for_one = re.search(r"(?i)max.model.len|per.slot", flags.sources.get("ctx_size", ""))
    return launch.server == "llama.cpp" and not (shares or is_for_one)


def _shrink_context(flags: ParsedFlags) -> bool:
    """Makes a divided -c one request's if the whole would switch YaRN on. True if it did."""
    context, parallel = flags.values.get("ctx_size", 0), flags.values.get("parallel", 1)
    if parallel < 2 or context <= FULL_CONTEXT:
        return False
    flags.values["ctx_size"] = max(each := context // parallel, FULL_CONTEXT)
    flags.note(
        f"--ctx-size {context} gave each of {parallel} requests {each:,} tokens. pintpot's is "
        f"what one request can use, so it becomes {flags.values['ctx_size']}."
    )
    return True
