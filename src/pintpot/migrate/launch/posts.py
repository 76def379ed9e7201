"""Forum posts: a command may be in a code block, in a sentence, or in pieces across both."""

import re
from collections.abc import Callable
from dataclasses import replace

from pintpot.migrate.launch.command import Command, Confidence
from pintpot.migrate.launch.limits import MAX_COMMANDS
from pintpot.migrate.launch.servers import MENTION, MODEL_FLAG
from pintpot.options.lookup import is_flag

_FENCE = re.compile(
    r"(?im)^[ \t]{0,8}(?:```|~~~)[`~]{0,3}(?:[a-z]{1,12}[ \t]*$)?|```[ \t]*$|\[/?code\]"
)
_INLINE_CODE = re.compile(r"(?<![^ (\n])`{1,3}([^`\s][^`]{0,4000})(?<!\s)`")


def unquote(text: str) -> str:
    """Removes the `>` of a quotation that holds a command."""
    quoted = [line.lstrip("> ") for line in text.split("\n") if line.lstrip().startswith(">")]
    has_command = any(_is_command(line) or is_flag(line) for line in quoted)
    return re.sub(r"(?m)^ {0,8}(?:> ?){1,8}", "", text) if has_command else text


def search(text: str, suffix: str, read: Callable[[str, str], list[Command]]) -> list[Command]:
    """Tries the code blocks, then the whole text, then inline code, until one runs a server."""

    def read_part(start: int, end: int, suffix: str = "") -> list[Command]:
        padding = "\n" * text.count("\n", 0, start)  # so that its lines keep their numbers
        return read(padding + _FENCE.sub(" ", text[start:end]) + "\n", suffix)

    found: list[Command] = []
    fences = list(_FENCE.finditer(text))[: 2 * MAX_COMMANDS]
    for opening, closing in zip(fences[::2], fences[1::2], strict=False):
        block = read_part(opening.end(), closing.start())
        if found and _is_flags(block):  # flags alone go to the command before, or else the next
            if _merge(found[-1], block[0]):
                continue
            block[0].confidence = found[-1].confidence  # so that --pick offers both
        if block and _is_flags(found) and _merge(block[0], found[0]):
            found.clear()
        found += block
    if not _runs_a_server(found):
        found = _with_prose(found, read_part(0, len(text), suffix))
    if not _runs_a_server(found):
        codes = [x for x in _INLINE_CODE.finditer(text) if _is_command(x[1]) or x[1][0] == "-"]
        spans = [code.span(1) for code in codes if " " in code[1]][:MAX_COMMANDS]
        found = _with_prose(found, [command for span in spans for command in read_part(*span)])
    return found


def _with_prose(in_blocks: list[Command], in_prose: list[Command]) -> list[Command]:
    """`in_prose` was read from the sentences, and perhaps from the blocks once more."""
    named = [command for command in in_prose if command.confidence > Confidence.FLAGS]
    if not (named and _is_flags(in_blocks)):
        return in_blocks + [x for x in in_prose if not any(_contains(old, x) for old in in_blocks)]
    flags = in_blocks[0]
    if any(_contains(command, flags) for command in named) or _merge(named[-1], flags):
        return named
    return [*named, replace(flags, confidence=named[-1].confidence)]  # so that --pick offers both


def _merge(command: Command, flags: Command) -> bool:
    """False if each has a model, since they are then alternatives."""
    if all(any(map(MODEL_FLAG.fullmatch, each.words)) for each in (command, flags)):
        return False
    note = f"The block of flags at {flags.name} is included."
    command.words, command.notes = command.words + flags.words, [*command.notes, *flags.notes, note]
    return True


def _runs_a_server(commands: list[Command]) -> bool:
    return any(command.confidence == Confidence.PROGRAM for command in commands)


def _is_command(line: str) -> bool:
    return bool(MENTION.search(line) and re.search(r"\s[-\\\u2013\u2014]", line))


def _is_flags(commands: list[Command]) -> bool:
    return [command.confidence for command in commands] == [Confidence.FLAGS]


def _contains(command: Command, part: Command) -> bool:
    is_within = "\0".join(["", *part.words, ""]) in "\0".join(["", *command.words, ""])
    return part.confidence == Confidence.FLAGS and is_within
